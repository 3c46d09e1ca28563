/* Calls any kernel from Python: checks the arrays, lends a workspace and releases the GIL.
 *
 * It uses only CPython's stable ABI, declared here so that no Python headers are needed. It explains
 * nothing: what it will not take it answers with REFUSED, and arguments.py says why. It is compiled after
 * pool.c, as one file. */
#include <stddef.h>

typedef struct PyObject PyObject;
typedef struct {
    void *buf;
    PyObject *obj;
    ptrdiff_t len, itemsize;
    int readonly, ndim;
    char *format;
    ptrdiff_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;
typedef struct {
    const char *name;
    PyObject *(*method)(PyObject *, PyObject *const *, ptrdiff_t);
    int flags;
    const char *doc;
} PyMethodDef;
enum { PyBUF_WRITABLE = 0x1, PyBUF_ND = 0x8, METH_FASTCALL = 0x80, Py_EQ = 2 };

int PyList_Append(PyObject *, PyObject *);
int PyObject_GetBuffer(PyObject *, Py_buffer *, int);
int PyObject_RichCompareBool(PyObject *, PyObject *, int);
int PySequence_DelItem(PyObject *, ptrdiff_t);
ptrdiff_t PyList_Size(PyObject *);
ptrdiff_t PyTuple_Size(PyObject *);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);
PyObject *PyLong_FromLong(long);
PyObject *PyObject_CallNoArgs(PyObject *);
PyObject *PyObject_GetAttr(PyObject *, PyObject *);
PyObject *PyObject_Type(PyObject *);
PyObject *PySequence_GetItem(PyObject *, ptrdiff_t);
PyObject *PyTuple_GetItem(PyObject *, ptrdiff_t);
void *PyEval_SaveThread(void);
void *PyLong_AsVoidPtr(PyObject *);
void Py_DecRef(PyObject *);
void PyBuffer_Release(Py_buffer *);
void PyErr_Clear(void);
void PyEval_RestoreThread(void *);
extern PyObject PyLong_Type, PyTuple_Type;

enum { REFUSED = -1, RAISED = -2 };

/* Slot and Plan are mirrored in caller.py. */
typedef struct {
    PyObject *dtype;
    const ptrdiff_t *shape;
    ptrdiff_t ndim, itemsize, bytes;
    ptrdiff_t bound; /* the plan supplies this argument, at `address`, and the call does not */
    void *address;
} Slot;

typedef int (*Entry)(void *const *args, void *packed, void *workspace, int threads);
typedef int (*PoolEntry)(void *const *, void *, void *, int, void (*launch)(Task *, void *, int));

typedef struct {
    Entry pack, run; /* either may be null */
    const Slot *slots;
    ptrdiff_t inputs, outputs, passed_inputs, threads;
    const int *forked;
    void *packed; /* null: the packed block is the start of the scratch block */
    ptrdiff_t workspace_offset, scratch_bytes;
    PyObject *idle_scratch, *new_scratch; /* a list of arrays; a function that makes another */
    PyObject *ndarray, *dtype_name;
    PoolEntry pack_with, run_with; /* null unless the pool may stand in for OpenMP */
    int (*thread_limit)(void); /* OpenMP's, which OMP_NUM_THREADS, threadpoolctl and torch all set; or null */
    ptrdiff_t size_count;
    const ptrdiff_t *sizes; /* they follow the outputs among the arguments */
} Plan;

static PyObject *type_of(PyObject *object) {
    PyObject *type = PyObject_Type(object);
    Py_DecRef(type);
    return type;
}

/* Whether `object` is a contiguous array of the slot's type and shape. If so, `view` holds it. */
static int take_array(const Plan *plan, const Slot *slot, PyObject *object, int flags, Py_buffer *view) {
    if (type_of(object) != plan->ndarray) return 0;
    PyObject *dtype = PyObject_GetAttr(object, plan->dtype_name);
    int same = dtype && PyObject_RichCompareBool(dtype, slot->dtype, Py_EQ) == 1;
    Py_DecRef(dtype);
    if (!same || PyObject_GetBuffer(object, view, flags) < 0) {
        PyErr_Clear();
        return 0;
    }
    same = view->ndim == slot->ndim;
    for (int axis = 0; same && axis < view->ndim; axis++) same = view->shape[axis] == slot->shape[axis];
    if (!same) PyBuffer_Release(view);
    return same;
}

static int aligned_and_apart(const Plan *plan, void *const *args) {
    for (ptrdiff_t i = 0; i < plan->inputs + plan->outputs; i++) {
        uintptr_t start = (uintptr_t)args[i], end = start + plan->slots[i].bytes;
        if (start == end) continue;
        if (start & (plan->slots[i].itemsize - 1)) return 0;
        for (ptrdiff_t j = 0; i >= plan->inputs && j < i; j++) {
            uintptr_t other = (uintptr_t)args[j], other_end = other + plan->slots[j].bytes;
            if (other != other_end && start < other_end && other < end) return 0;
        }
    }
    return 1;
}

/* The GIL guards the list of idle blocks, so concurrent calls never share one. */
static PyObject *borrow_scratch(const Plan *plan) {
    ptrdiff_t idle = PyList_Size(plan->idle_scratch);
    if (idle == 0) return PyObject_CallNoArgs(plan->new_scratch);
    PyObject *scratch = PySequence_GetItem(plan->idle_scratch, idle - 1);
    PySequence_DelItem(plan->idle_scratch, idle - 1);
    return scratch;
}

/* A call on tensors uses OpenMP's threads, which torch keeps spinning, and any other the pool's. */
static int launch(const Plan *plan, void *const *args, int is_on_tensors) {
    Py_buffer scratch;
    char *block = NULL;
    if (plan->scratch_bytes) {
        PyObject *array = borrow_scratch(plan);
        int failed = !array || PyObject_GetBuffer(array, &scratch, PyBUF_WRITABLE) < 0;
        Py_DecRef(array);
        if (failed) return RAISED;
        block = scratch.buf;
    }
    void *packed = plan->packed ? plan->packed : block;
    void *workspace = block ? block + plan->workspace_offset : NULL;
    int threads = *plan->forked ? 1 : (int)plan->threads;
    int limit = plan->thread_limit ? plan->thread_limit() : threads;
    if (limit < threads) threads = limit;
    int status = 0, has_pool = plan->run_with && !is_on_tensors && borrow_pool();

    void *interpreter = PyEval_SaveThread();
    if (plan->pack)
        status = has_pool ? plan->pack_with(args, packed, workspace, threads, launch_on_pool)
                          : plan->pack(args, packed, workspace, threads);
    if (status == 0 && plan->run)
        status = has_pool ? plan->run_with(args, packed, workspace, threads, launch_on_pool)
                          : plan->run(args, packed, workspace, threads);
    PyEval_RestoreThread(interpreter);
    if (has_pool) return_pool();

    if (block) {
        if (PyList_Append(plan->idle_scratch, scratch.obj) < 0) status = RAISED;
        PyBuffer_Release(&scratch);
    }
    return status;
}

/* `out` is a tuple, or the only output. With `addresses`, an int stands for memory already checked. */
static PyObject *call(PyObject *owner, PyObject *inputs, PyObject *out, int addresses) {
    const Plan *plan = PyLong_AsVoidPtr(PyTuple_GetItem(owner, 0));
    int several = type_of(out) == &PyTuple_Type;
    if (PyTuple_Size(inputs) != plan->passed_inputs || (several ? PyTuple_Size(out) : 1) != plan->outputs)
        return PyLong_FromLong(REFUSED);

    ptrdiff_t count = plan->inputs + plan->outputs, passed = 0, held = 0, i;
    void *args[count + plan->size_count + 1];
    for (i = 0; i < plan->size_count; i++) args[count + i] = (void *)plan->sizes[i];
    Py_buffer views[count + 1];
    for (i = 0; i < count; i++) {
        const Slot *slot = &plan->slots[i];
        if (slot->bound) {
            args[i] = slot->address;
            continue;
        }
        int is_output = i >= plan->inputs;
        PyObject *object = !is_output ? PyTuple_GetItem(inputs, passed++)
                           : several  ? PyTuple_GetItem(out, i - plan->inputs)
                                      : out;
        if (addresses && type_of(object) == &PyLong_Type)
            args[i] = PyLong_AsVoidPtr(object);
        else if (take_array(plan, slot, object, PyBUF_ND | (is_output ? PyBUF_WRITABLE : 0), &views[held]))
            args[i] = views[held++].buf;
        else
            break;
    }
    int status = i == count && aligned_and_apart(plan, args) ? launch(plan, args, addresses) : REFUSED;
    while (held) PyBuffer_Release(&views[--held]);
    return status == RAISED ? NULL : PyLong_FromLong(status);
}

static PyObject *on_arrays(PyObject *owner, PyObject *const *given, ptrdiff_t count) {
    return count == 2 ? call(owner, given[0], given[1], 0) : PyLong_FromLong(REFUSED);
}

static PyObject *on_addresses(PyObject *owner, PyObject *const *given, ptrdiff_t count) {
    return count == 2 ? call(owner, given[0], given[1], 1) : PyLong_FromLong(REFUSED);
}

/* A builtin function (inputs, out) -> status. `owner` is the plan's address, then what it points to. */
PyObject *ms_function(PyObject *owner, int addresses) {
    static PyMethodDef methods[] = {
        {"on_arrays", on_arrays, METH_FASTCALL, NULL},
        {"on_addresses", on_addresses, METH_FASTCALL, NULL},
    };
    return PyCFunction_NewEx(&methods[addresses], owner, NULL);
}

/* Sends a range of memory out of every core's caches, for cold timing. */
void ms_evict(const char *start, size_t bytes) {
    for (uintptr_t line = (uintptr_t)start & ~(uintptr_t)63; line < (uintptr_t)start + bytes; line += 64) {
#if defined(__aarch64__)
        __asm__ volatile("dc civac, %0" : : "r"(line) : "memory");
#else
        __asm__ volatile("clflush (%0)" : : "r"(line) : "memory");
#endif
    }
    __sync_synchronize();
}
