#include "collectives/collective.hpp"

#include "collectives/algorithms/host_fold.hpp"
#include "collectives/algorithms/move.hpp"
#include "collectives/algorithms/slice_fold.hpp"
#include "collectives/algorithms/two_shot.hpp"
#include "job/process.hpp"

namespace rankmesh {
namespace {

struct Statement {
  static constexpr size_t kMostBytes = 4 * kKiB;
  i32 line;
  u32 file_bytes, note_bytes;
  char text[2 * kMostBytes];
};

std::unique_ptr<Collective> make_of_class(std::shared_ptr<Team> team, Kind kind,
                                          Algorithm algorithm) {
  if (algorithm == Algorithm::automatic) return std::make_unique<Collective>(std::move(team));
  if (!is_reduction(kind)) {
    // A receiver may not know the size, so each class takes whichever way a sender has chosen.
    if (team->size() != 2 || team->span() || team->tuning().forced == Algorithm::staged) {
      return std::make_unique<Move>(std::move(team));
    }
    return std::make_unique<PairwiseMove>(std::move(team));
  }
  switch (algorithm) {
    case Algorithm::shared_result:
      return std::make_unique<SharedResult>(std::move(team));
    case Algorithm::one_shot:
      return std::make_unique<OneShot>(std::move(team));
    case Algorithm::host_fold:
      return std::make_unique<HostFold>(std::move(team));
    case Algorithm::pairwise:
      return std::make_unique<PairwiseReduction>(std::move(team));
    default:
      if (kind == Kind::reduce_scatter) return std::make_unique<ReduceScatter>(std::move(team));
      return std::make_unique<TwoShot>(std::move(team));
  }
}

}  // namespace

std::unique_ptr<Collective> Collective::make(std::shared_ptr<Team> team, Call&& call) {
  CollectiveQueue& queue = team->collectives();
  queue.open();
  const Algorithm algorithm = call.refused || call.op == Op::custom
                                  ? Algorithm::automatic
                                  : queue.selector.choose(call, call.x ? call.x.bytes() : 0);
  std::unique_ptr<Collective> made = make_of_class(std::move(team), call.kind, algorithm);
  made->call = std::move(call);
  made->algorithm_ = algorithm;
  return made;
}

void Collective::start() {
  const i64 first_bytes = call.refused ? 0 : prepare();
  first_bytes_ = std::max(first_bytes_, first_bytes);
  may_defer_ = team().span() && (extension() || team().span()->may_defer(call, out));
  if (out && out.bytes() >= kHugePage) team().process().pool().note_use(View(out), out.bytes());
  const i64 most_words = Record::most_words(call, out);
  if (most_words > kShortRecordWords) {
    long_words_.resize(most_words);
    words_ = long_words_.data();
  }
  record_words_ = Record::write(words_, call, out, source_) - words_;
  if (rides_with_record(first_bytes, most_words)) {
    Record::announce_payload(words_);
    payload_bytes_ = first_bytes;
  }
  if (is_open) phase_ = Phase::comparing;
  sequence_ = queue_.push(*this);
}

void Collective::expose() { team().process().activate(shared_team()); }

// The header is written in one burst: a peer that polls it takes the line away between slow stores.
void Collective::open() {
  staging_.begin_step();
  if (!call.refused) {
    publish(0, payload_bytes_ > 0 ? reinterpret_cast<char*>(words_ + record_words_)
                                  : staging_.input(rank_));
  }
  std::memcpy(staging_.header(rank_), words_, 8 * record_words_ + payload_bytes_);
  if (extension()) std::ranges::copy(extension()->words(), staging_.header(rank_) + record_words_);
  const i64 header_bytes =
      8 * record_words_ + payload_bytes_ + (extension() ? extension()->words().size_bytes() : 0);
  first_step_.arrive(words_, algorithm_, {i32(header_bytes), i32(first_bytes_ - payload_bytes_)},
                     extension(), host_fold_ ? &*host_fold_ : nullptr);
  phase_ = Phase::comparing;
}

Collective::Advance Collective::try_step(int spins) {
  if (phase_ == Phase::queued) {
    if (team().broken()) return finish({Outcome::broken});
    open();
    return Advance::stepped;
  }
  if (phase_ == Phase::differing) {
    if (!has_site()) return Advance::stalled;
    report_call();
    return Advance::stepped;
  }
  if (!staging_.all_arrived(spins)) return Advance::stalled;
  staging_.wake_sleepers();
  count_part();
  switch (phase_) {
    case Phase::comparing:
      return compare();
    case Phase::checking_joins:
      summary_.agreed = first_step_.summary().agreed;
      return settle();
    case Phase::moving:
      return take_step();
    default:
      read_reports();
      return Advance::finished;
  }
}

Collective::Advance Collective::compare() {
  first_step_.resume(words_);
  summary_ = first_step_.summary(extension());
  for (int rank = 0; size_ == 2 && rank < size_; ++rank) {
    const Record& record = first_step_.records()[rank];
    if (record.has_array() && !record.has(Record::kPayload)) staging_.note_buffers_used();
  }
  if (!summary_.leaves_joins) return settle();
  const bool fits = check_join(first_step_.load_all(), rank_);
  staging_.arrive(fits, [&](bool is_uniform) {
    const Summary outcome{.agreed = is_uniform && fits};
    std::memcpy(staging_.summary(), &outcome, sizeof outcome);
  });
  phase_ = Phase::checking_joins;
  return Advance::stepped;
}

void Collective::keep_records() {
  for (const Record& record : first_step_.load_all()) {
    reports.emplace_back().record.assign(record.words().begin(), record.words().end());
  }
}

Collective::Advance Collective::settle() {
  if (!summary_.agreed) {
    const Records records = first_step_.load_all();
    if (!(verdict_ = agree(records))) {
      verdict_ = {Outcome::mismatch};
      explain_extension();
    }
    keep_records();
    phase_ = Phase::differing;
    return Advance::stepped;
  }
  if (may_defer_ && std::max(summary_.longest_staged, summary_.longest_direct) >
                        team().span()->most_bytes(call)) {
    keep_records();
    if (!extension()) ticket = queue_.tickets++;
    return finish({Outcome::deferred});
  }
  try {
    steps_ = count_steps();
  } catch (const std::exception&) {
    shortage = std::current_exception();
  }
  if (steps_ == 0) {
    team().break_with(-1 - rank_);
    return finish({Outcome::no_memory});
  }
  phase_ = Phase::moving;
  return take_step();
}

Collective::Advance Collective::take_step() {
  if (summary_.any_remote && staging_.is_vetoed()) {
    restart();
    return Advance::stepped;
  }
  consume(step_);
  if (++step_ == steps_) {
    if (const int lost = summary_.any_direct ? team().context().lost_pool.load() : 0) {
      team().break_with(-lost);
    }
    // An owner that gave up may have changed its array while it was read.
    return finish(summary_.any_direct && team().broken() ? Failure{Outcome::broken} : verdict_);
  }
  staging_.note_buffers_used();
  staging_.begin_step();
  staging_.note_buffers_used();
  publish(step_, staging_.input(rank_));
  staging_.arrive();
  return Advance::stepped;
}

// No `x` has been overwritten. The record keeps its layout, since a report may be reading it.
void Collective::restart() {
  release_arrays();
  if (std::exchange(makes_out_, false)) {
    out.dtype = Dtype::none;
    block.reset();
  }
  if (source_.is_remote()) {
    source_ = {};
    words_[Record(words_, size_).source_word - words_] = source_.word();
  }
  counts.clear();
  verdict_ = {};
  step_ = steps_ = 0;
  prepare();
  phase_ = Phase::queued;
}

void Collective::report_call() {
  staging_.begin_step();
  auto& statement = *reinterpret_cast<Statement*>(staging_.header(rank_));
  statement.line = site().line;
  statement.file_bytes = std::string_view(site().file).copy(statement.text, Statement::kMostBytes);
  statement.note_bytes =
      call.note.copy(statement.text + statement.file_bytes, Statement::kMostBytes);
  const i32 bytes = offsetof(Statement, text) + statement.file_bytes + statement.note_bytes;
  team().span() ? team().span()->arrive(team(), {bytes, 0}, nullptr) : staging_.arrive();
  phase_ = Phase::reporting;
}

void Collective::read_reports() {
  for (int rank = 0; rank < size_; ++rank) {
    const auto& statement = *reinterpret_cast<const Statement*>(staging_.header(rank));
    reports[rank].line = statement.line;
    reports[rank].file.assign(statement.text, statement.file_bytes);
    reports[rank].note.assign(statement.text + statement.file_bytes, statement.note_bytes);
  }
}

Collective::Advance Collective::finish(Failure verdict) {
  verdict_ = verdict;
  return Advance::finished;
}

const char* Collective::locate_in_pool(int rank) {
  const Source source = first_step_.records()[rank].source();
  if (!source) return nullptr;
  queue_.pools.resize(size_);
  Pool::SharedMapping& pool = queue_.pools[rank];
  if (!pool) pool = team().process().pool().mapping_of(team().slot_index(rank));
  return pool->data() + source.position();
}

bool Collective::may_offer_address() const {
  return algorithm_ == Algorithm::single_copy && team().process().peer_memory().is_enabled() &&
         !team().context().is_single_copy_denied;
}

bool Collective::read_peer(int rank, i64 address, char* to, i64 bytes) {
  if (team().process().peer_memory().read(team().slot_index(rank), address, to, bytes)) return true;
  start_again_staged();
  return false;
}

void Collective::start_again_staged() {
  team().context().is_single_copy_denied = true;
  staging_.veto_next_step();
}

bool Collective::allocate_out() {
  makes_out_ = true;
  block = allocate_block(out.bytes());
  block ? out.lay_over(block.get()) : forgo_result();
  return bool(block);
}

bool Collective::detach_input() {
  Array& x = call.x;
  input_copy_ = allocate_block(x.bytes());
  if (!input_copy_) return false;
  View(x).read(0, x.bytes(), input_copy_.get());
  x.lay_over(input_copy_.get());
  return true;
}

Store Collective::choose_store(i64 bytes) const {
  return bytes < 256 * kKiB ? Store::cached : team().process().segment().store_for(bytes * size_);
}

}  // namespace rankmesh
