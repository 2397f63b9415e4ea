#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>

#include "cuda_double/engine/process.hpp"

namespace cuda_double {
namespace {

constexpr std::chrono::seconds deadlock_limit{60};
constexpr std::chrono::microseconds shortest_nap{20};
constexpr std::chrono::microseconds longest_nap{500};

thread_local int inside_depth = 0;
thread_local int call_depth = 0;

std::string_view environment(char const* name) {
  char const* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

template <class Number>
std::optional<Number> number_from_environment(char const* name) {
  std::string_view const text = environment(name);
  if (text.empty()) return std::nullopt;
  Number number{};
  auto const [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size()) {
    die(concat(name, " is '", text, "', not a whole number"));
  }
  return number;
}

Schedule schedule_from_environment() {
  std::string_view const name = environment("CUDA_DOUBLE_SCHEDULE");
  if (name.empty() || name == "lazy") return Schedule::lazy;
  if (name == "eager") return Schedule::eager;
  if (name == "random") return Schedule::random;
  die(concat("CUDA_DOUBLE_SCHEDULE is '", name, "'; use lazy, eager or random"));
}

Process& this_process() {
  static auto* const process = new Process;
  return *process;
}

}  // namespace

bool inside_double() { return inside_depth != 0; }
InsideDouble::InsideDouble() { ++inside_depth; }
InsideDouble::~InsideDouble() { --inside_depth; }

Call::Call() : process_{this_process()}, lock_{process_.mutex} { ++call_depth; }

Call::~Call() {
  if (--call_depth == 0) process_.memory.hide();
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

Process::Process() {
  auto const seed = number_from_environment<std::uint64_t>("CUDA_DOUBLE_SEED").value_or(0);
  scheduler.set_schedule(schedule_from_environment(), seed);
  host_dice.seed(seed);
  is_lagging = prints_waits = !environment("CUDA_DOUBLE_PRINT_WAITS").empty();
  if (auto index = number_from_environment<int>("CUDA_DOUBLE_STARVE")) scheduler.starve(*index);
  if (auto count = number_from_environment<int>("CUDA_DOUBLE_DEVICES")) device_count = *count;
  if (auto bytes = number_from_environment<std::size_t>("CUDA_DOUBLE_MEMORY")) {
    memory.set_capacity(*bytes);
  }
}

std::shared_ptr<Stream> Process::find_stream(cudaStream_t handle) const {
  if (handle == nullptr || handle == cudaStreamLegacy) return scheduler.null_stream();
  if (handle == cudaStreamPerThread) return scheduler.per_thread_stream();
  return streams.find(handle);
}

int Process::count_query(Mark const& mark) {
  if (std::exchange(issued_at_query_, scheduler.issued()) != scheduler.issued()) queries_.clear();
  return ++queries_[{mark.stream.get(), mark.position}];
}

bool Process::poll(Marks const& goal) {
  if (!all_awaited(goal)) {
    int const glances = is_lagging ? 1 : 0;
    int const queries = count_query(goal.back());
    if (queries <= glances) return false;
    if (queries == glances + 1) ++counters.host_waits;
  }
  if (!scheduler.pursue(goal)) return false;
  note_awaited(goal);
  memory.audit_recently_freed();
  return true;
}

void Process::wait(Marks const& goal, char const* caller) {
  if (!all_awaited(goal)) ++counters.host_waits;
  block_until([&] { return scheduler.pursue(goal); }, caller);
  note_awaited(goal);
  memory.trim_pool();
  memory.audit_recently_freed();
}

void Process::block_until(std::function<bool()> const& done, char const* caller) {
  auto last_progress = Clock::now();
  auto steps = scheduler.steps();
  auto nap = shortest_nap;
  while (!done()) {
    if (steps != scheduler.steps()) {
      steps = scheduler.steps();
      last_progress = Clock::now();
      nap = shortest_nap;
    } else if (Clock::now() - last_progress > deadlock_limit) {
      die(concat(caller, " made no progress for ", deadlock_limit.count(),
                 " s. A peer has died, stalled, called in another order or is blocked outside the "
                 "double; or a failed communicator awaits ncclCommAbort."));
    }
    memory.hide();
    mutex.unlock();
    std::this_thread::sleep_for(nap);
    mutex.lock();
    nap = std::min(2 * nap, longest_nap);
  }
}

}  // namespace cuda_double
