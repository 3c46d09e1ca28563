"""From generated source to machine code: finding a compiler, building, caching and exporting."""
