// Threads and their working memory. The OpenMP pool is torch's own, since torch is imported first.
#pragma once

#include <omp.h>

#include <new>

#include "simd.h"

namespace fas::FAS_ISA {

// Uninitialised memory on a cache line, with a line to spare for whole-vector accesses at its end.
template <class T> class Buffer {
 public:
  explicit Buffer(i64 count) : raw_(::operator new(count * sizeof(T) + 192)) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(raw_); }
  T* data() const { return reinterpret_cast<T*>((reinterpret_cast<std::uintptr_t>(raw_) + 63) / 64 * 64); }
  T& operator[](i64 i) const { return data()[i]; }

 private:
  void* raw_;
};

// Hands out consecutive parts of one thread's memory. Without memory it only measures.
class Arena {
 public:
  explicit Arena(char* base = nullptr) : base_(reinterpret_cast<std::uintptr_t>(base)) {}
  template <class T> T* take(i64 count) {
    const std::uintptr_t part = base_ + used_;
    used_ += round_up(count * sizeof(T), 64) + 64;
    return reinterpret_cast<T*>(part);
  }
  i64 used() const { return used_; }

 private:
  std::uintptr_t base_;
  i64 used_ = 0;
};

// Memory for the workers of one calling thread, kept from kernel to kernel. Each worker's part then stays in its own
// core's cache, and no page is faulted in again.
class Scratch {
 public:
  static Scratch& of_this_thread() {
    static thread_local Scratch scratch;
    return scratch;
  }
  ~Scratch() { delete memory_; }

  void reserve(i64 workers, i64 bytes) {
    if (workers <= workers_ && bytes <= bytes_) return;
    workers = greater(workers, workers_), bytes = round_up(greater(bytes, bytes_), 4096);
    Buffer<char>* larger = new Buffer<char>(workers * bytes);
    delete memory_;
    memory_ = larger, workers_ = workers, bytes_ = bytes;
  }
  char* part(i64 worker) const { return memory_->data() + worker * bytes_; }

  static constexpr i64 MOST_KEPT = 2 << 20;  // bytes for each worker

 private:
  Buffer<char>* memory_ = nullptr;
  i64 workers_ = -1, bytes_ = 0;
};

// No more threads than have a few microseconds of arithmetic each.
inline i64 threads_for(i64 threads, double operations) {
  return greater<i64>(1, i64(lesser(double(threads), operations / 1e5)));
}

// Runs body(task, workspace) for each task. Each thread has a workspace of its own, laid out by
// make(arena). No result may depend on which thread takes a task, and no task may call parallel_for.
template <class Make, class Body> void parallel_for(i64 tasks, i64 threads, Make make, Body body) {
  Arena measure;
  make(measure);
  const i64 workers = lesser(threads, tasks);
  Scratch passing;
  Scratch& memory = measure.used() <= Scratch::MOST_KEPT ? Scratch::of_this_thread() : passing;
  memory.reserve(workers, measure.used());  // out here, where running out raises instead of aborting
  // Each thread has its own run of tasks, so that neighbours stay in one cache, and then helps others.
  struct alignas(64) Run {
    i64 next, end;
  };
  const Buffer<Run> runs(workers);
  for (i64 t = 0; t < workers; ++t) runs[t] = {tasks * t / workers, tasks * (t + 1) / workers};
  const auto work = [&](i64 thread) {
    if (thread >= workers) return;
    Arena arena(memory.part(thread));
    auto workspace = make(arena);
    for (i64 t = 0; t < workers; ++t) {
      Run& run = runs[(thread + t) % workers];
      for (i64 task; (task = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED)) < run.end;) body(task, workspace);
    }
  };
  if (workers <= 1) return work(0);
  // The whole pool, even for fewer workers: libgomp ends the threads that a region leaves out.
#pragma omp parallel
  work(omp_get_thread_num());
}

template <class Body> void parallel_for(i64 tasks, i64 threads, Body body) {
  parallel_for(tasks, threads, [](Arena&) { return 0; }, [&](i64 task, int) { body(task); });
}

// Adds up rows of partial sums, always in the same order.
template <class T> void add_rows(const T* partials, i64 rows, i64 columns, double* totals) {
  for (i64 i = 0; i < columns; ++i) totals[i] = 0;
  for (i64 row = 0; row < rows; ++row)
    for (i64 i = 0; i < columns; ++i) totals[i] += partials[row * columns + i];
}

// Like parallel_for, but body(task, workspace, sums) adds to `count` sums, which end in `totals`. The
// caller picks the groups from the shape alone, so the thread count changes no bit of the result.
template <class T, class Make, class Body>
void parallel_sum(i64 tasks, i64 groups, i64 threads, i64 count, double* totals, Make make, Body body) {
  const Buffer<T> partials(groups * count);
  parallel_for(groups, threads, make, [&](i64 group, const auto& workspace) {
    T* sums = partials.data() + group * count;
    std::memset(sums, 0, count * sizeof(T));
    for (i64 task = tasks * group / groups; task < tasks * (group + 1) / groups; ++task) body(task, workspace, sums);
  });
  add_rows(partials.data(), groups, count, totals);
}

}  // namespace fas::FAS_ISA
