// One call in a program that XLA has compiled. rankmesh/comm/jit has its Python side.
#pragma once

#include <optional>

#include "calls/invocation.hpp"

namespace rankmesh::xla {

class CompiledCall {
 public:
  // `x` and `out` are arrays of the right dtype and shape, or None.
  CompiledCall(nb::object python, nb::object plans, nb::handle x, nb::handle out,
               std::vector<i64> bounds, std::vector<i64> expected, i64 tag, Site site);
  CompiledCall(const CompiledCall&) = delete;
  ~CompiledCall();

  // By the number that the program has for it. Null if it is gone. Neither needs the GIL.
  static CompiledCall* find(i64 number);
  // Gives the text of an error, if there is one.
  std::optional<std::string> run(char* x, char* out);

  const i64 number;

 private:
  InlineOutcome run_without_gil(char* x, char* out, i64& sequence);
  void run_with_gil(char* x, char* out, std::optional<i64> opened_sequence);
  void find_plan();
  void take_over(Invocation& invocation, Call& call, const Array& out, i64 sequence);

  const nb::object python_, plans_object_;
  const PlanCache& plans_;
  const i64 tag_;
  const Site site_;
  // They point to XLA's memory only during a call without the GIL, of which there is one at a time.
  Call call_;
  InlineResult result_;

  std::optional<u64> clearings_;  // Of `plans_`, when the plan was made.
  Shared<Plan> plan_;             // Null if Python makes the whole call.
  std::weak_ptr<Team> team_;      // Null unless the call can do without the GIL.
};

void bind_xla(nb::module_& module);

}  // namespace rankmesh::xla
