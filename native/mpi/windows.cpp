// The handlers of MPI.Win. rankmesh/MPI/windows has the rules.
#include <nanobind/stl/vector.h>

#include <map>

#include "mpi/buffers.hpp"
#include "mpi/requests.hpp"
#include "python/window_handle.hpp"

namespace rankmesh::mpi {
namespace {

// As in rankmesh/MPI/windows/state.py and rankmesh/MPI/constants.py.
enum TargetEpoch : u8 {
  kLocked = 1,
  kLockedAll = 2,
  kStarted = 4,
  kHoldsShared = 8,
  kHoldsExclusive = 16
};
enum WindowEpoch : u8 { kFenced = 1, kHasStart = 2, kHasPost = 4 };
enum AccessVariant { kFetches = 1, kGivesRequest = 2, kIsSingle = 4 };
constexpr i64 kNoCheck = 1024, kNoSucceed = 16384, kLockExclusive = 234, kLockShared = 235;

struct WinDescription {
  nb::object owner, views, fence;
  WindowHandle* handle;
  u8 *epochs, *exposures;  // Those of WindowState.
  std::vector<i64> units;
  nb::object attachments;  // Of a dynamic window: the window of its tables. Otherwise None.
  // The ranks of the groups that it has met lately, by their states.
  mutable std::vector<std::pair<nb::object, std::vector<int>>> groups;
};

// Keeps the window for the length of a call, whatever other threads do with its handle.
class Win {
 public:
  explicit Win(const Arguments& arguments)
      : state_(nb::borrow(state_of<"Win">(arguments.raw[0]))),
        description_(description_of<WinDescription>(state_.ptr())) {}

  explicit operator bool() const { return description_ && handle().window().is_usable(); }
  const WinDescription* operator->() const { return description_; }
  WindowHandle& handle() const { return *description_->handle; }
  std::span<u8> epochs() const { return {description_->epochs, size_t(handle().window().size())}; }
  u8& whole_epoch() const { return description_->epochs[epochs().size()]; }
  std::span<u8> exposures() const { return {description_->exposures, epochs().size()}; }
  bool is_any_open() const {
    return std::ranges::any_of(epochs(), [](u8 epoch) { return epoch != 0; });
  }

  bool read_rank(PyObject* given, int& rank) const {
    i64 number;
    if (!*this || !read_plain_integer(given, number) || !handle().has_rank(number)) return false;
    rank = int(number);
    return true;
  }

  bool read_group(PyObject* given, std::vector<int>& ranks) const {
    const nb::object group = nb::borrow(state_of<"Group">(given));
    if (!*this || !group.is_valid()) return false;
    auto& known = description_->groups;
    for (const auto& [state, its_ranks] : known) {
      if (state.is(group)) return ranks = its_ranks, true;
    }
    const nb::object found = call_method<"ranks_of">(state_, attribute<"ids">(group));
    if (found.is_none()) return false;
    if (known.size() == kMostGroups) known.clear();
    known.emplace_back(group, ranks = nb::cast<std::vector<int>>(found));
    return true;
  }

 private:
  static constexpr size_t kMostGroups = 32;

  const nb::object state_;
  const WinDescription* const description_;
};

bool is_one_run(const Region& region) {
  const Datatype& type = *region.type;
  return type.is_dense || (region.count == 1 && type.dims.empty() && type.runs.empty());
}

// As many elements, of one dtype.
bool are_alike(const Region& a, const Region& b) {
  const Array &first = a.type->element, &second = b.type->element;
  return a.bytes() == b.bytes() && a.type->value == b.type->value && first.dtype == second.dtype &&
         first.text == second.text;
}

bool are_alike_or_bytes(const Region& a, const Region& b) {
  const auto is_bytes = [](const Region& each) { return each.type->element.dtype == Dtype::uint8; };
  return is_bytes(a) || is_bytes(b) ? a.bytes() == b.bytes() : are_alike(a, b);
}

// Items at another rank, which lie in its window and in an epoch that is open.
class WinTarget {
 public:
  WinTarget(const Win& win, const char* call) : win_(win), call_(call) {}

  // What `target` leaves out is as in `like`.
  bool read(PyObject* rank, PyObject* target, const Region& like) {
    if (!win_.read_rank(rank, rank_)) return false;
    i64 displacement = 0;
    region = like;
    if (PyTuple_CheckExact(target) || PyList_CheckExact(target)) {
      const Py_ssize_t length = PySequence_Fast_GET_SIZE(target);
      PyObject** const items = PySequence_Fast_ITEMS(target);
      if (length < 1 || length > 3 || !read_plain_integer(items[0], displacement) ||
          (length > 1 && !read_plain_integer(items[1], region.count))) {
        return false;
      }
      if (length == 3) {
        const nb::object kept = nb::borrow(items[2]);
        const Shared<Datatype>* const type = datatype_of(kept.ptr());
        if (!type) return false;
        region.type = *type;
      }
    } else if (target != Py_None && !read_plain_integer(target, displacement)) {
      return false;
    }
    const Window::Part& part = win_.handle().window().part(rank_);
    const Datatype& type = *region.type;
    if (!(win_.epochs()[rank_] || win_.whole_epoch() & kFenced) || region.count < 1 ||
        region.count > INT32_MAX ||
        __builtin_mul_overflow(displacement, win_->units[rank_], &start_) || start_ < 0 ||
        start_ > std::min(part.bytes, INT64_MAX / 2)) {
      return false;
    }
    const i64 reach = (region.count - 1) * type.extent;
    region.origin = part.data + start_;
    const i64 low = start_ + type.low + std::min<i64>(reach, 0);
    const i64 high = start_ + type.high + std::max<i64>(reach, 0);
    return (part.is_mapped || is_one_run(region)) && type.size > 0 && low >= 0 &&
           high <= part.bytes && (win_->attachments.is_none() || is_attached(low, high));
  }

  void copy(char* flat, bool is_write) const {
    if (is_one_run(region)) return win_.handle().copy(call_, rank_, run(), flat, is_write);
    without_gil_if_long(region.bytes(), [&] {
      is_write ? region.unpack(flat, region.bytes()) : region.pack(flat);
    });
    sys::full_fence();
  }

  void accumulate(Accumulation how, i64 itemsize, const char* operand, char* before) const {
    const i64 bytes = region.bytes(), count = bytes / itemsize;
    if (is_one_run(region)) {
      return win_.handle().accumulate(call_, rank_, run(), count, how, operand, before);
    }
    const Block there = allocate_block(bytes);
    if (!there) throw std::bad_alloc();
    const WindowHandle::Updating updating(win_.handle(), call_, rank_);
    without_gil_if_long(bytes, [&] {
      region.pack(there.get());
      if (before) copy_bytes(before, there.get(), bytes);
      const char* const sources[] = {there.get(), operand};
      if (how.fold) how.fold(there.get(), sources, 2, 0, count);
      if (how.fold || how.replaces) region.unpack(how.fold ? there.get() : operand, bytes);
    });
  }

  void compare_swap(const char* expected, const char* desired, char* before) const {
    win_.handle().compare_swap(call_, rank_, run(), expected, desired, before);
  }

  Region region;

 private:
  // The table is as in rankmesh/MPI/windows/attachments.py.
  bool is_attached(i64 low, i64 high) const {
    using Row = std::array<i64, 2>;
    WindowHandle& tables = *nb::inst_ptr<WindowHandle>(win_->attachments);
    const WindowWait reading{WindowWait::lock, rank_, true};
    tables.acquire(call_, reading);
    const Row* const head = reinterpret_cast<const Row*>(tables.window().part(rank_).data);
    const Row* const last =
        std::upper_bound(head + 1, head + 1 + (*head)[1], Row{low, INT64_MAX}) - 1;
    const bool is_inside = last != head && high <= (*last)[1];
    tables.release(reading);
    return is_inside;
  }

  Run run() const { return {start_ + region.type->offset, region.bytes()}; }

  const Win& win_;
  const char* const call_;
  int rank_;
  i64 start_;
};

// A buffer of the origin's, as contiguous bytes.
class WinOrigin {
 public:
  bool read(PyObject* spec, bool writable) { return buffer_.read(spec, writable, region); }
  bool is_one_element() const {
    return region.count == 1 && region.type->is_dense &&
           region.bytes() == region.type->element.itemsize;
  }

  char* source() {
    char* const flat = room();
    if (scratch_) region.pack(flat);
    return flat;
  }
  char* room() {
    if (is_one_run(region)) return region.origin + region.type->offset;
    if (!(scratch_ = allocate_block(region.bytes()))) throw std::bad_alloc();
    return scratch_.get();
  }
  void write_back() const {
    if (scratch_) region.unpack(scratch_.get(), region.bytes());
  }

  Region region;

 private:
  Buffer buffer_;
  Block scratch_;
};

nb::object end_access(const Arguments& arguments) {
  return arguments.method.variant & kGivesRequest ? finished_request() : nb::none();
}

nb::object put_or_get(const Arguments& arguments) {
  const bool is_get = arguments.method.variant & kFetches;
  const Win win(arguments);
  WinOrigin own;
  WinTarget target(win, is_get ? "Get" : "Put");
  if (!own.read(arguments.at(0), is_get) ||
      !target.read(arguments.at(1), arguments.at(2), own.region) ||
      !are_alike_or_bytes(own.region, target.region)) {
    return {};
  }
  target.copy(is_get ? own.room() : own.source(), !is_get);
  if (is_get) own.write_back();
  return end_access(arguments);
}

struct WinKernel {
  Accumulation how;
  i64 itemsize;
};

// Null if only Python has that operation on those elements. Those that it finds are predefined, and
// so live for good.
const WinKernel* find_win_kernel(PyObject* op_handle, const Datatype& type) {
  const u64 element_id = type.element_id;
  static auto& known = *new std::map<std::pair<PyObject*, u64>, WinKernel>;
  PyObject* const op = state_of<"Op">(op_handle);
  if (!op) return nullptr;
  if (const auto found = known.find({op, element_id}); found != known.end()) return &found->second;
  const nb::object fields =
      call_python(from_adapter<"window_kernel">(), nb::handle(op_handle), call_python(type.state));
  if (fields.is_none()) return nullptr;
  const Op code = nb::cast<Op>(fields[0]);
  const Fold fold =
      code == Op::none ? nullptr : kernels.find_fold(nb::cast<Dtype>(fields[1]), code);
  return &(known[{op, element_id}] = {{fold, nb::cast<bool>(fields[2])}, nb::cast<i64>(fields[3])});
}

nb::object accumulate_in_win(const Arguments& arguments) {
  const int variant = arguments.method.variant, fetches = variant & kFetches;
  const Win win(arguments);
  WinOrigin own, result;
  WinTarget target(win, variant & kIsSingle ? "Fetch_and_op"
                        : fetches           ? "Get_accumulate"
                                            : "Accumulate");
  if (!own.read(arguments.at(0), false) || (fetches && !result.read(arguments.at(1), true)))
    return {};
  if (!target.read(arguments.at(1 + fetches), arguments.at(2 + fetches), own.region) ||
      !are_alike(own.region, target.region) || (fetches && !are_alike(own.region, result.region))) {
    return {};
  }
  if (variant & kIsSingle &&
      !(own.is_one_element() && result.is_one_element() && PyIndex_Check(arguments.at(3)))) {
    return {};
  }
  const WinKernel* const kernel = find_win_kernel(arguments.at(3 + fetches), *target.region.type);
  if (!kernel) return {};
  const i64 bytes = own.region.bytes();
  const char* const operand = own.source();
  char* const before = fetches ? result.room() : nullptr;
  if (before && std::abs(before - operand) < bytes) return {};
  target.accumulate(kernel->how, kernel->itemsize, operand, before);
  if (fetches) result.write_back();
  return end_access(arguments);
}

nb::object compare_and_swap(const Arguments& arguments) {
  const Win win(arguments);
  WinOrigin own[3];  // What is desired, what is expected, and the result.
  WinTarget target(win, "Compare_and_swap");
  for (int place = 0; place < 3; ++place) {
    if (!own[place].read(arguments.at(place), place == 2) || !own[place].is_one_element() ||
        !are_alike(own[0].region, own[place].region)) {
      return {};
    }
  }
  if (!PyIndex_Check(arguments.at(4)) ||
      !target.read(arguments.at(3), arguments.at(4), own[0].region)) {
    return {};
  }
  target.compare_swap(own[1].source(), own[0].source(), own[2].room());
  return nb::none();
}

nb::object synchronised() {
  catch_up();
  return nb::none();
}

nb::object fence_win(const Arguments& arguments) {
  const Win win(arguments);
  i64 assertion;
  if (!win || !read_plain_integer(arguments.at(0), assertion) || win.whole_epoch() & ~kFenced ||
      win.is_any_open()) {
    return {};
  }
  call_python(win->fence);
  win.whole_epoch() = assertion & kNoSucceed ? 0 : kFenced;
  return synchronised();
}

nb::object lock_win(const Arguments& arguments) {
  const Win win(arguments);
  int rank;
  i64 type, assertion;
  if (!win.read_rank(arguments.at(0), rank) || !read_plain_integer(arguments.at(1), type) ||
      !read_plain_integer(arguments.at(2), assertion) || win.epochs()[rank] ||
      win.whole_epoch() & kHasStart || (type != kLockShared && type != kLockExclusive)) {
    return {};
  }
  const u8 holds = assertion & kNoCheck ? 0 : type == kLockShared ? kHoldsShared : kHoldsExclusive;
  if (holds) win.handle().acquire("Lock", {WindowWait::lock, rank, type == kLockShared});
  win.epochs()[rank] = kLocked | holds;
  return synchronised();
}

nb::object unlock_win(const Arguments& arguments) {
  const Win win(arguments);
  int rank;
  if (!win.read_rank(arguments.at(0), rank) || !(win.epochs()[rank] & kLocked)) return {};
  const u8 epoch = std::exchange(win.epochs()[rank], 0);
  if (epoch != kLocked) win.handle().release({WindowWait::lock, rank, bool(epoch & kHoldsShared)});
  return synchronised();
}

nb::object lock_all_of_win(const Arguments& arguments) {
  const Win win(arguments);
  i64 assertion;
  if (!win || !read_plain_integer(arguments.at(0), assertion) || win.whole_epoch() & kHasStart ||
      win.is_any_open()) {
    return {};
  }
  const u8 holds = assertion & kNoCheck ? 0 : kHoldsShared;
  if (holds) win.handle().lock_all("Lock_all");
  std::ranges::fill(win.epochs(), kLockedAll | holds);
  return synchronised();
}

nb::object unlock_all_of_win(const Arguments& arguments) {
  const Win win(arguments);
  if (!win || !(win.epochs()[0] & kLockedAll)) return {};
  if (win.epochs()[0] & kHoldsShared) win.handle().unlock_all();
  std::ranges::fill(win.epochs(), 0);
  return synchronised();
}

// Every access is complete already, so a flush only checks its epoch.
nb::object flush_win(const Arguments& arguments) {
  const Win win(arguments);
  int rank;
  const bool is_locked =
      win.read_rank(arguments.at(0), rank) && win.epochs()[rank] & (kLocked | kLockedAll);
  return is_locked ? synchronised() : nb::object();
}

nb::object flush_all_of_win(const Arguments& arguments) {
  const Win win(arguments);
  const auto is_locked = [](u8 epoch) { return epoch & (kLocked | kLockedAll); };
  return win && std::ranges::any_of(win.epochs(), is_locked) ? synchronised() : nb::object();
}

nb::object post_win(const Arguments& arguments) {
  const Win win(arguments);
  std::vector<int> origins;
  if (!win.read_group(arguments.at(0), origins) || win.whole_epoch() & kHasPost) return {};
  win.whole_epoch() |= kHasPost;
  for (const int origin : origins) {
    win.exposures()[origin] = true;
    win.handle().window().tell(origin, WindowWait::post);
  }
  return nb::none();
}

nb::object start_win(const Arguments& arguments) {
  const Win win(arguments);
  std::vector<int> targets;
  if (!win.read_group(arguments.at(0), targets) || win.whole_epoch() & kHasStart ||
      win.is_any_open()) {
    return {};
  }
  win.handle().take_news("Start", targets, WindowWait::post, true);
  win.whole_epoch() = (win.whole_epoch() & ~kFenced) | kHasStart;
  for (const int target : targets) win.epochs()[target] = kStarted;
  return synchronised();
}

nb::object complete_win(const Arguments& arguments) {
  const Win win(arguments);
  if (!win || !(win.whole_epoch() & kHasStart)) return {};
  win.whole_epoch() &= ~kHasStart;
  for (size_t rank = 0; rank < win.epochs().size(); ++rank) {
    if (std::exchange(win.epochs()[rank], 0))
      win.handle().window().tell(int(rank), WindowWait::completion);
  }
  return synchronised();
}

// The variant says whether it may wait.
nb::object end_exposure(const Arguments& arguments) {
  const Win win(arguments);
  if (!win || !(win.whole_epoch() & kHasPost)) return {};
  const bool may_wait = arguments.method.variant;
  std::vector<int> origins;
  for (size_t rank = 0; rank < win.exposures().size(); ++rank) {
    if (win.exposures()[rank]) origins.push_back(int(rank));
  }
  const bool has_ended =
      win.handle().take_news(may_wait ? "Wait" : "Test", origins, WindowWait::completion, may_wait);
  if (has_ended) {
    std::ranges::fill(win.exposures(), false);
    win.whole_epoch() &= ~kHasPost;
  }
  catch_up();
  return nb::bool_(has_ended);
}

nb::object sync_win(const Arguments& arguments) {
  sys::full_fence();
  return Win(arguments) ? synchronised() : nb::object();
}

}  // namespace

void bind_windows(nb::module_& module) {
  const auto describe = [](WinDescription* self, WindowHandle& handle, nb::bytearray epochs,
                           nb::bytearray exposures, nb::callable fence, std::vector<i64> units,
                           WindowHandle* attachments) {
    const size_t size = handle.window().size();
    if (epochs.size() != size + 1 || exposures.size() != size || units.size() != size) {
      throw nb::value_error("these are not of that window");
    }
    // A view keeps the bytes where they are.
    const auto view = [](nb::handle bytes) { return own(PyMemoryView_FromObject(bytes.ptr())); };
    new (self) WinDescription{nb::find(handle),
                              nb::make_tuple(view(epochs), view(exposures)),
                              fence,
                              &handle,
                              static_cast<u8*>(epochs.data()),
                              static_cast<u8*>(exposures.data()),
                              std::move(units),
                              attachments ? nb::find(*attachments) : nb::none(),
                              {}};
  };
  const auto arg = nb::arg();
  nb::class_<WinDescription>(module, "MpiWin")
      .def("__init__", describe, arg, arg, arg, arg, arg, nb::arg().none());
  define_handler("Win.Put", put_or_get);
  define_handler("Win.Accumulate", accumulate_in_win);
  define_handler("Win.Compare_and_swap", compare_and_swap);
  define_handler("Win.Fence", fence_win);
  define_handler("Win.Lock", lock_win);
  define_handler("Win.Unlock", unlock_win);
  define_handler("Win.Lock_all", lock_all_of_win);
  define_handler("Win.Unlock_all", unlock_all_of_win);
  define_handler("Win.Flush", flush_win);
  define_handler("Win.Flush_all", flush_all_of_win);
  define_handler("Win.Post", post_win);
  define_handler("Win.Start", start_win);
  define_handler("Win.Complete", complete_win);
  define_handler("Win.Wait", end_exposure);
  define_handler("Win.Sync", sync_win);
}

}  // namespace rankmesh::mpi
