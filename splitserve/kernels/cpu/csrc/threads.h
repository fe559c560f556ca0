#pragma once

#include "simd.h"

typedef void (*Task)(const void *job, i64 index);

// Runs task(job, 0) to task(job, count - 1) on the pool and the calling thread. Calls cannot nest.
void parallel_for(i64 count, Task task, const void *job);

// Does the same, but each thread takes consecutive indices until it must help another finish.
void parallel_in_runs(i64 count, Task task, const void *job);

i64 thread_count(void);

// Scratch memory belongs to the calling thread, and lasts until it asks for the same slot again.
// It is kept between calls, because fresh pages cost more than a small kernel does.
enum { SCRATCH_JOB, SCRATCH_ROUTES, SCRATCH_PRODUCTS, SCRATCH_BLOCKS, SCRATCH_BANDS, SCRATCH_TASK,
       SCRATCH_ROUNDED, SCRATCH_ROUNDED_KEYS, SCRATCH_SLOTS };
void *scratch(int slot, i64 bytes);
