/* Runs one of the programs linked with it: `driver INDEX THREADS POISON < job > results`.
 *
 * The job is the numbers of inputs, outputs and sizes; the bytes in each array and in the two blocks of memory;
 * the sizes' values; and then the inputs' bytes. The results are the status and the outputs' bytes. */
#define _DEFAULT_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef ALIGNMENT
#define ALIGNMENT 1
#endif

typedef int (*entry)(void *const *, void *, void *, int);
extern const entry entries[][2];

/* Memory whose end is fenced, by the address sanitizer or else by a page that cannot be touched. */
static void *fenced(size_t size, int poison) {
  void *memory;
#ifdef SANITIZED
  if (posix_memalign(&memory, 64, size)) exit(3);
#else
  size_t page = (size_t)sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
  char *start = mmap(0, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || (room && mprotect(start + page, room, PROT_READ | PROT_WRITE))) exit(3);
  memory = start + page + room - (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
#endif
  return memset(memory, poison, size);
}

static void take(void *memory, size_t size) {
  if (fread(memory, 1, size, stdin) != size) exit(3);
}

int main(int argc, char **argv) {
  if (argc != 4) return 3;
  const entry *program = entries[atoi(argv[1])];
  int threads = atoi(argv[2]), poison = atoi(argv[3]);
  size_t counts[3];
  take(counts, sizeof counts);
  size_t inputs = counts[0], arguments = inputs + counts[1], sizes[arguments + 2];
  void *memory[arguments + counts[2] + 1];
  take(sizes, sizeof sizes);
  take(memory + arguments, counts[2] * sizeof *memory);
  for (size_t i = 0; i < arguments; i++) memory[i] = fenced(sizes[i], poison);
  for (size_t i = 0; i < inputs; i++) take(memory[i], sizes[i]);

  void *packed = fenced(sizes[arguments], poison), *workspace = fenced(sizes[arguments + 1], poison);
  int32_t status = program[0](memory, packed, workspace, threads);
  memset(workspace, poison, sizes[arguments + 1]);
  if (!status) status = program[1](memory, packed, workspace, threads);

  fwrite(&status, sizeof status, 1, stdout);
  for (size_t i = inputs; i < arguments; i++) fwrite(memory[i], 1, sizes[i], stdout);
  return 0;
}
