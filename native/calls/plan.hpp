// A plan holds all that follows from a call's signature. Python's validator makes it, once, and a
// communicator keeps it under a key that is quick to read from the arguments.
//
// The signature is the method, the arguments that count by value (such as `op`, `root` and `axis`),
// and the kind, dtype and number of axes of `x`. Extents, addresses, counts, tags and `out` are
// read on every call. rankmesh/core/plans.py explains the fields.
#pragma once

#include <unordered_map>

#include "calls/operand.hpp"
#include "calls/shared.hpp"
#include "collectives/algorithms/neighbors.hpp"
#include "python/handles.hpp"

namespace rankmesh {

struct Arguments;

// The sorts of call, each of which has its own way from arguments to a result.
enum class Family : u8 { arrays, objects, messages, neighbors, exchange };

constexpr int kNobody = -2;  // A peer of None.

struct Plan {
  Plan(nb::object made, Family family);

  // Null if an engine that is written in Python carries the call.
  const std::shared_ptr<Team>* native_team() const {
    return team && team->team && fork_depth == sys::fork_depth ? &team->team : nullptr;
  }

  // As `PlanCache::prepare_collective`, for a plan that sends a message.
  void prepare_send() const {
    if (channel && native_team()) channel->claim_next();
  }

  Span* span() const { return native_team() ? (*native_team())->span() : nullptr; }

  void fill(Call& call) const {
    call.kind = kind;
    call.purpose = purpose;
    call.op = op;
    call.root = root;
    call.axis = axis;
    call.join_axis = join_axis;
    call.wants_counts = wants_counts;
  }

  nb::object python;  // As the validator made it.
  Family family;
  TeamHandle* team;
  int fork_depth = -1;  // Of the process that joined.
  bool is_traced, has_timeout;

  // Collectives.
  Kind kind = Kind::barrier;
  u8 purpose = 0;
  Op op = Op::none;
  int root = 0, axis = 0, join_axis = 0;
  bool sends = false, receives = false, wants_counts = false;
  nb::object result_dtype, folded_dtype, converted_dtype;  // Of a reduction. The last may be null.
  Array result, folded;                                    // The same two, with no shape.

  // Of a tree, whose plan is otherwise that of gathering its heads. The root is negative for all.
  Op tree_op = Op::none;
  int tree_root = -1;

  // Messages. Peers are ranks of the team.
  int dest = kNobody, source = kNobody, source_shift = 0;
  u8 subcontext = 0;
  mutable const ChannelWriter* channel = nullptr;  // To `dest`, once it is known.
  bool pickles = false, peeks = false, polls = false, any_tag = false, wants_status = false;

  // Neighbourhood collectives: which ports have a peer.
  std::shared_ptr<const Topology> topology;
  std::vector<bool> destinations, sources;
  bool sends_one = false;

  // An exchange that serves a reduction: its operation, for the ranks to compare and report.
  std::string note;
  i64 op_name = 0;

  std::vector<nb::object> singletons;  // Their addresses are in its key.
};

class PlanCache {
 public:
  static constexpr size_t kMostPlans = 2048;

  PlanCache(int rank, int size, i64 max_bytes, bool stages_for_itself)
      : rank(rank),
        size(size),
        limits{max_bytes, false},
        array_limits{max_bytes, stages_for_itself} {}

  // `array` is what the plan may depend on: `x` if that is read, and otherwise `out` or nothing.
  Shared<Plan> find(const Arguments& arguments, const Operand& x, const Array& array);
  // For a front end, which has keys of its own. `make` gives what a validator would, or None.
  template <class Make>
  Shared<Plan> find(Family family, std::initializer_list<u64> words, Make make) {
    Key key;
    key.add(u64(family));
    for (const u64 word : words) key.add(word);
    if (const Shared<Plan>* const known = look_up(key)) return *known;
    const u64 clearings = clearings_;
    nb::object made = make();
    const auto plan = made.is_none() ? Shared<Plan>() : Shared<Plan>::make(std::move(made), family);
    if (clearings == clearings_) keep(key, plan);
    return plan;
  }
  // Most of a small collective's time goes on winning its header back from the peers' caches. That
  // can overlap with reading its arguments.
  void prepare_collective() const {
    if (const auto* team = collective_ ? collective_->native_team() : nullptr) {
      (*team)->collectives().claim_next_header();
    }
  }
  void clear();
  u64 clearings() const { return clearings_; }
  size_t count() const { return plans_.size(); }

  const int rank, size;
  const Limits limits, array_limits;  // The second are for collectives on arrays.

 private:
  struct Key {
    void add(u64 word) { words[length++] = word; }
    bool operator==(const Key& other) const {
      if (length != other.length) return false;
      for (int at = 0; at < length; ++at) {
        if (words[at] != other.words[at]) return false;
      }
      return true;
    }
    int length = 0;
    u64 words[11];
  };
  struct Hash {
    size_t operator()(const Key& key) const noexcept;
  };

  using Table = std::unordered_map<Key, Shared<Plan>, Hash>;

  const Shared<Plan>* look_up(const Key& key);
  void keep(const Key& key, const Shared<Plan>& plan);
  Shared<Plan> validate(const Arguments& arguments, const Key* key, u32 singletons);

  Table plans_;
  const Table::value_type* recent_[32] = {};  // By hash. The table's own lookup divides.
  u64 clearings_ = 0;
  Shared<Plan> collective_;  // Any that is in the table, for its team.
};

}  // namespace rankmesh
