#include "cpu/threads.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "minidnn/device.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace minidnn::cpu {
namespace {

#if defined(__SSE2__)
constexpr uint64_t kFlushBits = 0x8040;  // FTZ and DAZ.
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;  // FZ.
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
void relax() {}
#endif

// Long enough to stay awake between the steps of a Python loop.
constexpr std::chrono::microseconds kSpinTime{1000};

// Waits up to kSpinTime for `ready`, giving way to other threads if there are more of them than cores.
template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 128; ++i) {
      if (ready()) return true;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

// A job ends when its tasks are done, not when every worker has seen it: one that is asleep or has lost
// its core delays nobody.
class ThreadPool::Crew {
 public:
  explicit Crew(int size) : queues_(size) {}

  ~Crew() {
    stopping_ = true;
    wake(start_);
    for (std::thread& worker : workers_) worker.join();
  }

  void hire() {
    for (size_t thread = workers_.size() + 1; thread < queues_.size(); ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  }

  void run(const Job& job) {
    job_ = job;
    for (size_t i = 0; i < queues_.size(); ++i) {
      queues_[i].tasks = Range{0, job.tasks}.part(i, queues_.size());
      queues_[i].taken.store(0, std::memory_order_relaxed);
      queues_[i].stolen.store(0, std::memory_order_relaxed);
    }
    open_ = ++jobs_;
    if (sleepers_ > 0) wake(start_);
    work(0);
    open_ = 0;
    wait(finish_, [&] { return inside_ == 0; });
  }

 private:
  struct alignas(128) Queue {
    Range tasks;
    std::atomic<int64_t> taken{0}, stolen{0};  // By anybody, and by others than its own thread.
  };

  void serve(int thread) {
    const FlushDenormals flush;
    for (uint64_t last = 0; !stopping_;) {
      wait(start_, [&] {
        const uint64_t job = open_;
        return stopping_ || (job != 0 && job != last);
      });
      ++inside_;
      // Looking again from inside keeps run() from replacing the job under this thread.
      if (const uint64_t job = open_) {
        last = job;
        work(thread);
      }
      if (--inside_ == 0 && sleepers_ > 0) wake(finish_);
    }
  }

  void work(int thread) {
    for (size_t i = 0; i < queues_.size(); ++i) {
      Queue& queue = queues_[(thread + i) % queues_.size()];
      // Helpers start from the far end, so that each thread's tasks, and with them its data, stay in one piece.
      int64_t own = queue.tasks.begin;
      while (queue.taken.load(std::memory_order_relaxed) < queue.tasks.size() &&
             queue.taken.fetch_add(1, std::memory_order_relaxed) < queue.tasks.size()) {
        const int64_t index =
            i == 0 ? own++ : queue.tasks.end - 1 - queue.stolen.fetch_add(1, std::memory_order_relaxed);
        job_.call(job_.task, index, thread);
      }
    }
  }

  template <class Ready>
  void wait(std::condition_variable& signal, Ready ready) {
    if (spin_until(ready)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    signal.wait(lock, ready);
    --sleepers_;
  }

  void wake(std::condition_variable& signal) {
    std::unique_lock{mutex_}.unlock();  // A sleeper is now either waiting or yet to test its condition.
    signal.notify_all();
  }

  Job job_{};
  uint64_t jobs_ = 0;
  std::vector<Queue> queues_;
  std::vector<std::thread> workers_;
  std::atomic<uint64_t> open_{0};  // The number of the job that workers may join, or 0.
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> inside_{0};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable start_, finish_;
};

ThreadPool::ThreadPool(int threads) : size_(threads) {}

ThreadPool::~ThreadPool() { abandon_parents_crew(); }

void ThreadPool::abandon_parents_crew() {
  if (process_ != getpid()) static_cast<void>(crew_.release());  // Its threads cannot be joined, nor its lock taken.
}

void ThreadPool::start() {
  if (size_ == 1) return;
  abandon_parents_crew();
  if (!crew_) {
    crew_ = std::make_unique<Crew>(size_);
    process_ = getpid();
  }
  try {
    crew_->hire();
  } catch (const std::system_error& error) {
    crew_.reset();  // Gives back the stacks of those that did start.
    throw OutOfMemory("cannot start " + std::to_string(size_) + " threads (" + error.what() +
                      "); set `threads` lower, or raise the limits on memory and processes");
  }
}

void ThreadPool::run(const Job& job) {
  if (crew_ && job.tasks > 1) return crew_->run(job);
  for (int64_t index = 0; index < job.tasks; ++index) job.call(job.task, index, 0);
}

}  // namespace minidnn::cpu
