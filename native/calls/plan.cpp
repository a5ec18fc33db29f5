#include "calls/plan.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <optional>

#include "calls/method.hpp"
#include "python/callbacks.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

template <Name name, class Value>
void read_field(nb::handle plan, Value& value) {
  value = nb::cast<Value>(attribute<name>(plan));
}

void read_dtype(nb::object dtype, nb::object& kept, Array& array) {
  array.ndim = 0;
  make_ndarray(kept = std::move(dtype), array);
  array.data = nullptr;
}

// What tells an argument's value from every other. All spellings of an integer are one value.
struct Value {
  enum Sort : u64 { integer, text, singleton, function } sort;
  u64 word;
};

std::optional<Value> value_of(PyObject* argument) {
  if (i64 number; read_integer(argument, number)) return Value{Value::integer, u64(number)};
  if (PyUnicode_Check(argument)) {
    const Py_ssize_t length = PyUnicode_GET_LENGTH(argument);
    if (!PyUnicode_IS_ASCII(argument) || length > 7) return std::nullopt;
    u64 word = length;
    for (Py_ssize_t at = 0; at < length; ++at)
      word = word << 8 | PyUnicode_1BYTE_DATA(argument)[at];
    return Value{Value::text, word};
  }
  auto* const enum_type = reinterpret_cast<PyTypeObject*>(from_callbacks<"Enum">().ptr());
  if (argument == Py_None || PyBool_Check(argument) || is_numpy_bool(argument) ||
      PyObject_TypeCheck(argument, enum_type)) {
    return Value{Value::singleton, std::uintptr_t(argument)};
  }
  if (!PyFunction_Check(argument) && !PyCFunction_Check(argument)) {
    const nb::object name = callback<"name_foreign_op">(nb::handle(argument));
    if (!name.is_none()) return value_of(name.ptr());
  }
  // A function is an operand: one plan serves all, and keeps none alive.
  if (PyCallable_Check(argument)) return Value{Value::function, 0};
  return std::nullopt;
}

}  // namespace

Plan::Plan(nb::object made, Family family) : python(std::move(made)), family(family) {
  const nb::object handle = attribute<"team">(python);
  team = handle.is_none() ? nullptr : nb::cast<TeamHandle*>(handle);
  if (team && team->team && !team->team->process().forked()) fork_depth = sys::fork_depth;
  read_field<"is_traced">(python, is_traced);
  read_field<"has_timeout">(python, has_timeout);
  if (family == Family::messages) {
    read_field<"dest">(python, dest);
    read_field<"source">(python, source);
    read_field<"source_shift">(python, source_shift);
    read_field<"subcontext">(python, subcontext);
    read_field<"pickles">(python, pickles);
    read_field<"peeks">(python, peeks);
    read_field<"polls">(python, polls);
    read_field<"any_tag">(python, any_tag);
    read_field<"wants_status">(python, wants_status);
    return;
  }
  if (family == Family::exchange) {
    read_field<"purpose">(python, purpose);
    read_field<"note">(python, note);
    read_field<"op_name">(python, op_name);
    return;
  }
  if (family == Family::neighbors) {
    read_field<"purpose">(python, purpose);
    read_field<"has_destination">(python, destinations);
    read_field<"has_source">(python, sources);
    read_field<"sends_one">(python, sends_one);
    if (team) topology = nb::cast<std::shared_ptr<Topology>>(attribute<"topology">(python));
    return;
  }
  Call call;
  Array out;
  read_call(attribute<"call">(python), call, out);
  kind = call.kind;
  purpose = call.purpose;
  op = call.op;
  root = call.root;
  axis = call.axis;
  join_axis = call.join_axis;
  wants_counts = call.wants_counts;
  read_field<"sends">(python, sends);
  read_field<"receives">(python, receives);
  if (const nb::object tree = attribute<"tree">(python); !tree.is_none()) {
    tree_op = nb::cast<Op>(tree[0]);
    tree_root = nb::cast<int>(tree[1]);
  }
  if (!is_reduction(kind)) return;
  read_dtype(attribute<"result_dtype">(python), result_dtype, result);
  read_dtype(attribute<"folded_dtype">(python), folded_dtype, folded);
  if (nb::object dtype = attribute<"converted_dtype">(python); !dtype.is_none()) {
    converted_dtype = std::move(dtype);
  }
}

size_t PlanCache::Hash::operator()(const Key& key) const noexcept {
  u64 hash = 0;
  for (int at = 0; at < key.length; ++at) hash = (hash + key.words[at]) * 0x9e3779b97f4a7c15;
  return hash >> 32;
}

Shared<Plan> PlanCache::find(const Arguments& arguments, const Operand& x, const Array& array) {
  const Method& method = arguments.method;
  Key key;
  key.add(std::uintptr_t(&method));
  key.add(u64(x.array_kind) << 16 | u64(array.dtype) << 8 | (array ? array.ndim : 0));
  if (array.dtype == Dtype::opaque) key.add(std::hash<std::string>{}(array.text));
  bool has_key = true;
  u32 singletons = 0;
  for (u32 left = arguments.passed & method.by_value; left != 0; left &= left - 1) {
    const int index = std::countr_zero(left);
    const std::optional<Value> value = value_of(arguments.values[index]);
    if (!(has_key = value.has_value())) break;
    key.words[1] |= (value->sort | 4) << (24 + 3 * index);
    key.add(value->word);
    singletons |= u32(value->sort == Value::singleton) << index;
  }
  if (!has_key) return validate(arguments, nullptr, 0);
  const Shared<Plan>* const known = look_up(key);
  return known ? *known : validate(arguments, &key, singletons);
}

const Shared<Plan>* PlanCache::look_up(const Key& key) {
  const Table::value_type*& recent = recent_[Hash{}(key) % std::size(recent_)];
  if (recent && recent->first == key) return &recent->second;
  const auto found = plans_.find(key);
  return found == plans_.end() ? nullptr : &(recent = &*found)->second;
}

[[gnu::noinline]] void PlanCache::keep(const Key& key, const Shared<Plan>& plan) {
  if (plans_.size() >= kMostPlans) clear();
  plans_.try_emplace(key, plan);
  if (plan && plan->family != Family::messages && plan->team) collective_ = plan;
}

[[gnu::noinline]] Shared<Plan> PlanCache::validate(const Arguments& arguments, const Key* key,
                                                   u32 singletons) {
  const u64 clearings = clearings_;
  auto plan = Shared<Plan>::make(arguments.call_body(), arguments.method.family);
  // Another thread may have freed the communicator meanwhile.
  if (!key || clearings != clearings_) return plan;
  for (; singletons != 0; singletons &= singletons - 1) {
    plan->singletons.push_back(nb::borrow(arguments.values[std::countr_zero(singletons)]));
  }
  keep(*key, plan);
  return plan;
}

void PlanCache::clear() {
  ++clearings_;
  std::ranges::fill(recent_, nullptr);
  // Dropping a plan may run Python code, which must find the table whole.
  const auto dropped = std::exchange(plans_, {});
  collective_ = {};
}

void bind_plans(nb::module_& module) {
  nb::class_<PlanCache>(module, "PlanCache")
      .def(nb::init<int, int, i64, bool>())
      .def("clear", &PlanCache::clear)
      .def("__len__", &PlanCache::count);
  nb::class_<Topology>(module, "Topology")
      .def("__init__",
           [](Topology* self, const std::vector<std::array<int, 4>>& edges) {
             std::vector<Edge> all;
             for (const auto& [a, b, c, d] : edges) all.push_back({a, b, c, d});
             new (self) Topology(std::move(all));
           })
      .attr("MAX_PORTS") = Topology::kMaxPorts;
}

}  // namespace rankmesh
