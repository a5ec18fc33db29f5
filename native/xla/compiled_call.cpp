#include "xla/compiled_call.hpp"

#include <mutex>

#include "python/numpy.hpp"

namespace rankmesh::xla {
namespace {

// Never destroyed: XLA's threads may outlive `main`.
auto& compiled_calls = *new std::unordered_map<i64, CompiledCall*>;
sys::Mutex compiled_calls_lock;
i64 compiled_count = 0;

class HeldGil {
 public:
  HeldGil() {
    // One of XLA's threads keeps its state, since making one takes longer than a call.
    const bool is_new = !PyGILState_GetThisThreadState();
    state_ = guard_shutdown(PyGILState_Ensure);
    if (is_new) PyGILState_Ensure();
  }
  ~HeldGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// Tells `find_site` and rankmesh.diagnostics.compiled which call this thread is making.
class Serving {
 public:
  Serving(const Site& site, nb::handle call) : outer_(std::exchange(compiled_site, &site)) {
    if (thread_) PyDict_SetItem(threads_.ptr(), thread_.ptr(), call.ptr());
    PyErr_Clear();
  }
  ~Serving() {
    compiled_site = outer_;
    if (thread_) PyDict_DelItem(threads_.ptr(), thread_.ptr());
    PyErr_Clear();
  }

 private:
  const nb::handle threads_ = from_module<"rankmesh.diagnostics.compiled", "serving">();
  const nb::object thread_ = nb::steal(PyLong_FromUnsignedLong(PyThread_get_thread_ident()));
  const Site* const outer_;
};

void read_spec(nb::handle ndarray, Array& array) {
  if (ndarray.is_none()) return;
  read_array(ndarray, array);
  array.array_kind = kJax;
  array.lay_over(nullptr);
}

// XLA may give an empty array no address, and NumPy would then allocate one.
char* address_or_any(char* data) {
  alignas(64) static char anywhere;
  return data ? data : &anywhere;
}

// A compiled loop on the main thread would otherwise never let a signal's handler run.
bool is_time_for_signals() {
  static std::atomic<i64> next = 0;
  const i64 now = sys::coarse_now();
  if (now < next.load(std::memory_order_relaxed)) return false;
  next.store(now + 250 * kMillisecond, std::memory_order_relaxed);
  return true;
}

}  // namespace

CompiledCall::CompiledCall(nb::object python, nb::object plans, nb::handle x, nb::handle out,
                           std::vector<i64> bounds, std::vector<i64> expected, i64 tag, Site site)
    : number(++compiled_count),
      python_(std::move(python)),
      plans_object_(std::move(plans)),
      plans_(nb::cast<PlanCache&>(plans_object_)),
      tag_(tag),
      site_(site) {
  read_spec(x, call_.x);
  read_spec(out, result_.out);
  call_.bounds = std::move(bounds);
  call_.expected = std::move(expected);
  const std::lock_guard lock(compiled_calls_lock);
  compiled_calls[number] = this;
}

CompiledCall::~CompiledCall() {
  const std::lock_guard lock(compiled_calls_lock);
  compiled_calls.erase(number);
}

CompiledCall* CompiledCall::find(i64 number) {
  const std::lock_guard lock(compiled_calls_lock);
  const auto found = compiled_calls.find(number);
  return found == compiled_calls.end() ? nullptr : found->second;
}

InlineOutcome CompiledCall::run_without_gil(char* x, char* out, i64& sequence) {
  if (!gil_free_calls.try_enter()) return InlineOutcome::unsuited;
  InlineOutcome outcome = InlineOutcome::unsuited;
  const std::shared_ptr<Team> team = team_.lock();
  if (team && clearings_ == plans_.clearings() && plan_->fork_depth == sys::fork_depth) {
    call_.x.data = x;
    result_.out.data = out;
    sequence = team->collectives().next_sequence();
    outcome = run_inline(*team, call_, result_);
    if (outcome == InlineOutcome::finished) note_call_ended(team->process());
  }
  gil_free_calls.leave();
  return outcome;
}

// Again whenever the communicator drops its own plans, as it does when it is freed.
void CompiledCall::find_plan() {
  const u64 clearings = plans_.clearings();
  const nb::object made = call_method<"make_plan">(python_);
  const Family family = nb::cast<Family>(attribute<"family">(python_));
  plan_ = made.is_none() ? Shared<Plan>() : Shared<Plan>::make(made, family);
  team_.reset();
  clearings_ = clearings;
  if (!plan_ || family != Family::arrays) return;
  plan_->fill(call_);
  if (plan_->native_team() && !plan_->span() && !plan_->is_traced) team_ = *plan_->native_team();
}

// From a first step that was opened without the GIL, and whose peers were late.
void CompiledCall::take_over(Invocation& invocation, Call& call, const Array& out, i64 sequence) {
  const std::shared_ptr<Team> team = team_.lock();
  if (!team) throw nb::value_error("the communicator has been freed");
  try {
    if (team->collectives().next_sequence() != sequence) {
      throw std::runtime_error("two threads made collectives on one communicator at once");
    }
    auto collective = Collective::make(team, std::move(call));
    collective->out = out;
    collective->is_open = true;
    invocation.start(std::move(collective));
  } catch (const std::exception&) {
    team->break_with(-1 - team->rank());
    throw;
  }
}

void CompiledCall::run_with_gil(char* x, char* out, std::optional<i64> opened_sequence) {
  if (!opened_sequence && clearings_ != plans_.clearings()) find_plan();
  Call call = call_;
  InlineResult result;
  result.out = result_.out;
  call.x.data = x;
  result.out.data = out;
  if (!plan_) {
    const auto view = [&](const Array& array) {
      return array ? wrap_view(array, python_) : nb::none();
    };
    return void(call_method<"perform">(python_, view(call.x), view(result.out)));
  }
  Invocation invocation(false);
  invocation.plan = plan_;
  invocation.bytes = (call.x ? call.x : result.out).bytes();
  invocation.x.array_kind = invocation.out.array_kind = kJax;
  if (call.x) invocation.x.take_part(python_, {});
  if (result.out) invocation.out.take_part(python_, {});
  try {
    if (opened_sequence) {
      take_over(invocation, call, result.out, *opened_sequence);
    } else if (plan_->family == Family::arrays) {
      start_on_arrays(invocation, call, result);
    } else {
      start_message(invocation, call.x, tag_, result.out, tag_);
    }
  } catch (const std::exception&) {
    nb::python_error error = current_error();
    invocation.end_span(error.value());
    throw error;
  }
  if (!invocation.is_immediate()) invocation.finish();
}

std::optional<std::string> CompiledCall::run(char* x, char* out) {
  x = address_or_any(x);
  out = address_or_any(out);
  i64 sequence = 0;
  const bool heeds_signals = is_time_for_signals();
  const InlineOutcome outcome =
      heeds_signals ? InlineOutcome::unsuited : run_without_gil(x, out, sequence);
  if (outcome == InlineOutcome::finished) return std::nullopt;
  const HeldGil held;
  if (gil_free_calls.runs() == 0) {
    return "rankmesh cannot keep this call in order: the function was not started by jax.jit in "
           "this process, or this release of JAX starts it in a way that rankmesh does not know";
  }
  const Serving serving(site_, python_);
  try {
    if (heeds_signals)
      call_python(from_module<"rankmesh.diagnostics.compiled", "raise_if_interrupted">());
    run_with_gil(x, out, outcome == InlineOutcome::opened ? std::optional(sequence) : std::nullopt);
    return std::nullopt;
  } catch (const std::exception&) {
    const nb::python_error error = current_error();
    call_python(from_module<"rankmesh.diagnostics.compiled", "note_failure">(), error.value());
    return "a call of rankmesh has failed";
  }
}

}  // namespace rankmesh::xla
