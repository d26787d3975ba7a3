// What went wrong, in words for the kernel's author.
#pragma once

#include <string>
#include <string_view>

namespace tl::sim {

// Lines are those of the generated file. runtime/simulator.py turns them into Python's.
struct Fault {
  std::string cause, hint;
  int line = 0;
};
inline thread_local Fault last_fault;

inline void append(std::string &to, std::string_view part) { to += part; }
inline void append(std::string &to, long long number) { to += std::to_string(number); }
template <class... Parts> [[gnu::cold]] std::string text(const Parts &...parts) {
  std::string joined;
  (append(joined, parts), ...);
  return joined;
}
inline std::string line_mark(int line) { return text("<line ", line, ">"); }
inline std::string counted(long long count, const char *noun) { return text(count, " ", noun, count == 1 ? "" : "s"); }

// Abandons the running block. A `line` of -1 stands for the running thread's.
[[noreturn]] void fail(const char *kind, const std::string &cause, const char *hint, int line = -1);

// For calls that the CUDA driver would refuse.
inline int refuse(const std::string &cause, const char *hint) {
  constexpr int invalid_value = 1;
  last_fault = {cause, hint};
  return invalid_value;
}

}  // namespace tl::sim
