// Runs the kernel with no XLA, so that sanitizers and emulators can. Every buffer is an allocation
// of its own exact size, where XLA would pool them.
//
// It answers requests on standard input until that ends; driver.py writes them. A request is one
// line of text, then the arguments' bytes. The answer is a line with the number of helpers that the
// kernel asked for, or -1 if it refused the call, then the results' bytes.
#include <cstring>
#include <deque>
#include <iostream>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>

#include "kernel.h"

using namespace fnrnn;

namespace {

using Task = std::function<void()>;

// A pool that does with each task what its `habit` says.
class Scheduler {
 public:
  explicit Scheduler(std::string habit) : habit_(std::move(habit)) {}

  void operator()(Task task) {
    const char* const habits[] = {"threads", "inline", "blocking", "late", "dropped"};
    static std::vector<Task> for_ever;
    std::unique_lock lock(mutex_);  // The workers of an ensemble ask for helpers of their own.
    const std::string habit = habit_ == "mixed" ? habits[asked % std::size(habits)] : habit_;
    ++asked;
    if (habit == "threads") threads_.emplace_back(std::move(task));
    if (habit == "late") late_.push_back(std::move(task));
    if (habit == "hoarded") for_ever.push_back(std::move(task));
    lock.unlock();
    if (habit == "inline") task();
    if (habit == "blocking") std::thread(std::move(task)).join();
  }

  ~Scheduler() {
    for (Task& task : late_) threads_.emplace_back(std::move(task));
    for (std::thread& thread : threads_) thread.join();
  }

  std::size_t asked = 0;

 private:
  std::string habit_;
  std::mutex mutex_;
  std::vector<std::thread> threads_;
  std::vector<Task> late_;
};

template <class T>
T next() {
  T value{};
  std::cin >> value;
  return value;
}

Buffers next_buffers(std::deque<std::string>& names) {
  Buffers buffers(next<std::size_t>());
  for (auto& [name, buffer] : buffers) {
    name = names.emplace_back(next<std::string>());
    buffer = {Type(next<int>()), next<Index>(), nullptr};
  }
  return buffers;
}

bool accepts(const Task& task) {
  try {
    task();
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

void serve(const std::string& instruction_set) {
  Scheduler scheduler(next<std::string>());  // First, so that late tasks outlive every buffer.
  const Pool pool{next<Index>(), std::ref(scheduler)};
  const bool is_gelu = next<std::string>() == "fnrnn_gelu";
  std::vector<Index> fields(next<std::size_t>());
  for (Index& field : fields) field = next<Index>();
  std::deque<std::string> names;
  Call call{instruction_set, next_buffers(names), next_buffers(names), pool};
  std::cin.ignore();

  const std::size_t answers = call.results.size();
  const Span<Index> words{fields.data(), static_cast<Index>(fields.size())};
  if (!is_gelu) {
    Index size = 0;
    accepts([&] { size = scratch_floats(instruction_set, words) * fields[0]; });
    call.results.emplace_back("scratch", Buffer{Type::kFloat32, size, nullptr});
  }
  std::vector<std::unique_ptr<char[]>> memory;
  for (Buffers* buffers : {&call.arguments, &call.results}) {
    for (auto& [name, buffer] : *buffers) {
      buffer.data = memory.emplace_back(new char[buffer.bytes()]).get();
      // All ones is NaN, which shows up wherever the kernel reads before it writes.
      std::memset(buffer.data, 0xff, buffer.bytes());
    }
  }
  for (auto& [name, buffer] : call.arguments) {
    std::cin.read(static_cast<char*>(buffer.data), buffer.bytes());
  }

  const Buffers results = call.results;  // The kernel cuts the call's down to one member.
  const bool has_run = accepts(
      [&] { is_gelu ? run_gelu(call, fields.at(0), fields.at(1)) : run_pass(call, words); });

  std::cout << (has_run ? static_cast<Index>(scheduler.asked) : -1) << '\n';
  for (std::size_t i = 0; i < answers; ++i) {
    const Buffer& result = results[i].second;
    std::cout.write(static_cast<char*>(result.data), result.bytes());
  }
  std::cout.flush();
}

}  // namespace

// UBSan probes memory through a pipe, and ThreadSanitizer takes two threads' probes for a race.
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_suppressions() {
  return "race:__sanitizer::IsAccessibleMemoryRange";
}

int main() {
  for (const char* name : instruction_sets()) std::cout << name << ' ';
  std::cout << std::endl;
  for (std::string instruction_set; std::cin >> instruction_set;) serve(instruction_set);
}
