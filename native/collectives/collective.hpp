// The course of every collective: exchange records, agree, then publish and consume step by step.
//
// The first step carries the record together with the first chunk, so checking costs no step of its
// own. If the calls differ, a second step tells everyone where each was made. On its own, this
// class is a barrier: it agrees and moves nothing.
#pragma once

#include <exception>

#include "collectives/agreement.hpp"
#include "job/pool.hpp"
#include "job/team.hpp"

namespace rankmesh {

class Collective : public Operation {
 public:
  // Of the class that the table chooses. The caller fills in `out`, and then starts it.
  static std::unique_ptr<Collective> make(std::shared_ptr<Team> team, Call&& call);
  explicit Collective(std::shared_ptr<Team> team) : Operation(std::move(team)) { queue_.open(); }

  static constexpr i64 kShortRecordWords = 31;
  static bool rides_with_record(i64 payload_bytes, i64 most_words) {
    return payload_bytes > 0 && 8 * most_words + payload_bytes <= 8 * kShortRecordWords;
  }

  void start() final;
  void expose() final;
  Progress advance(int spins) final { return queue_.advance(spins); }
  void abandon(i64 reason = 0) final { queue_.abandon(*this, reason); }
  std::vector<int> awaited() final { return queue_.awaited(); }

  std::span<const i64> record() const { return {words_, size_t(record_words_)}; }
  i64 sequence() const { return sequence_; }
  bool may_defer() const { return may_defer_; }

  Call call;
  bool is_open = false;     // Its first step has been published already; see inline.hpp.
  std::vector<i64> counts;  // The length that came from each rank, if the call wants them.

  std::exception_ptr shortage;  // Why a peer's pool could not be mapped.

  // What each rank called, if the calls differ, an `out` does not fit, or it is deferred.
  struct CallReport {
    std::vector<i64> record;
    std::string file, note;
    int line = 0;
  };
  std::vector<CallReport> reports;
  i64 ticket = 0;  // Its place among those that are deferred.

  // For the queue.
  enum class Advance { stalled, stepped, finished };
  Advance try_step(int spins);
  bool waiting() const { return phase_ != Phase::queued && phase_ != Phase::differing; }
  Failure verdict() const { return verdict_; }
  virtual void release_arrays() {}  // After this, no peer writes to them.
  Collective* next = nullptr;

 protected:
  // Before the others are heard from: returns how much the first step publishes, and sets
  // `source_` if peers are to read `x` where it is.
  virtual i64 prepare() { return 0; }
  virtual const Extension* extension() const { return nullptr; }
  virtual void explain_extension() {}  // The records agree, and the extensions do not.
  // Once all agree: returns the number of steps, or 0 if memory ran out.
  virtual i64 count_steps() { return 1; }
  virtual void publish(i64 /*step*/, char* /*to*/) {}
  virtual void consume(i64 /*step*/) {}

  const char* published_by(int rank) const {
    return step_ == 0 ? first_step_.published_by(rank) : staging_.input(rank);
  }
  const char* locate_in_pool(int rank);  // Null unless that rank's `x` is read there.
  bool may_offer_address() const;
  // Through the kernel. If that fails, it calls `start_again_staged`.
  bool read_peer(int rank, i64 address, char* to, i64 bytes);
  void start_again_staged();  // All ranks do, at the next step.
  bool detach_input();        // Copies `x`, which `out` would overwrite too early.
  bool allocate_out();        // If that fails, it calls `forgo_result`.
  // The rank takes all steps for its peers' sake, and then fails.
  void forgo_result() { verdict_ = {Outcome::no_memory}; }
  Store choose_store(i64 bytes) const;

  CollectiveQueue& queue_ = team().collectives();
  Staging& staging_ = queue_.staging;
  FirstStep& first_step_ = queue_.first_step;
  const int rank_ = team().rank(), size_ = team().size();
  Source source_;
  Summary summary_;
  i64 first_bytes_ = 0;  // What the first step publishes.
  std::optional<Span::HostFold> host_fold_;

 private:
  enum class Phase : u8 { queued, comparing, checking_joins, moving, differing, reporting };

  void open();
  Advance compare();
  Advance settle();
  Advance take_step();
  void restart();
  void keep_records();
  void report_call();
  void read_reports();
  Advance finish(Failure verdict);

  Phase phase_ = Phase::queued;
  Algorithm algorithm_ = Algorithm::automatic;
  bool makes_out_ = false, may_defer_ = false;
  i64 step_ = 0, steps_ = 0, sequence_ = 0, record_words_ = 0, payload_bytes_ = 0;
  Failure verdict_;
  Block input_copy_;
  i64* words_ = short_words_;
  std::vector<i64> long_words_;
  i64 short_words_[kShortRecordWords];
};

}  // namespace rankmesh
