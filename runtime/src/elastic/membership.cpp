#include "elastic/membership.hpp"

#include <algorithm>
#include <thread>

#include "common/signals.hpp"
#include "elastic/program_identity.hpp"
#include "limber/checkpoint/internal/background_saver.hpp"

namespace limber {
namespace {

using Cause = GroupOutcome::Cause;

// A reception answers from a thread of its own, and one that is wrongly left out only joins again.
constexpr int kHeartbeatsPerPatience = 4;
// In a row, that the same members form without taking a step, before they give up.
constexpr int kMaxFruitlessGroups = 3;

}  // namespace

void pause_since(Clock::time_point began) {
  std::this_thread::sleep_for(Seconds(std::clamp(seconds_since(began) / 100, 0.0001, 0.01)));
}

Membership::Membership(const Settings& settings, const GroupOptions& launch,
                       std::optional<Lease>& lease, LeaseHooks hooks, HeldState& held, Logger log)
    : settings_(settings),
      launch_(launch),
      lease_(lease),
      hooks_(std::move(hooks)),
      held_(held),
      log_(std::move(log)),
      directory_(launch.directory),
      program_(identify_program(settings)),
      start_deadline_(deadline_after(launch.timeouts.start)),
      reception_({.interface = launch.interface,
                  .patience = launch.timeouts.heartbeat / kHeartbeatsPerPatience,
                  .wanted_by_other_nodes =
                      [this] {
                        try {
                          return notes().read(kRemoteNote).has_value();
                        } catch (const Error&) {
                          return false;  // The training thread reports a bad disk.
                        }
                      }}),
      self_{reception_.contact(), launch.launch_id, launch.rank} {}

ElasticStatus Membership::read_status() const {
  return read_elastic_status(directory_.locate());
}

void Membership::watch(const ElasticRoster& roster) {
  std::vector<Contact> contacts;
  contacts.reserve(roster.members.size());
  for (const Member& member : roster.members) contacts.push_back(member.contact);
  reception_.watch(contacts);
}

int Membership::count(const ElasticRoster& roster, Reach reach) const {
  return static_cast<int>(std::ranges::count_if(roster.members, [&](const Member& member) {
    return reception_.reach(member.contact.id) == reach;
  }));
}

std::vector<Member> Membership::waiting_joiners() const {
  std::map<std::string, Member> by_id;  // one that calls again may show twice
  for (const std::string& request : reception_.knocks()) {
    Member joiner = decode_member(request);
    if (!roster_.rank_of(joiner.contact.id)) by_id[joiner.contact.id] = joiner;
  }
  std::vector<Member> joiners;
  joiners.reserve(by_id.size());
  for (auto& [id, joiner] : by_id) joiners.push_back(std::move(joiner));
  return joiners;
}

int Membership::joiners() const {
  return reception_.has_knocks() ? static_cast<int>(waiting_joiners().size()) : 0;
}

int Membership::free_gpu() const {
  return free_gpu_for(roster_, self_.contact);
}

void Membership::note_starting() {
  GenerationNotes(directory_.locate(), lease_->generation()).post(kRosterNote, encode(roster_));
}

void Membership::note_formed(ControlPlane& plane) {
  if (!changed_) {
    for (const std::string& member : plane.allgather("the roll call", encode(self_))) {
      roster_.members.push_back(decode_member(member));
    }
    generation_ = plane.roster().generation;
    if (plane.rank() == 0) notes().post(kRosterNote, encode(roster_));
  }
  if (plane.num_nodes() > 1) reception_.open_to_other_nodes();
  reception_.watch({});
  reception_.offer("", nullptr);
}

void Membership::end_job(int code) {
  if (generation_ == 0) return;
  try {
    // The first ending stands.
    const GenerationNotes notes = this->notes();
    ended_job_ = ended_job_ || read_ending(notes) || notes.post(kEndingNote, std::to_string(code));
  } catch (const Error& error) {
    ended_job_ = true;
    log_.warn("cannot tell the other ranks that the job has ended: {}", error.what());
  }
}

Membership::Next Membership::go_on_after(const GroupOutcome& outcome) {
  if (generation_ == 0) {
    // Another launch, or the rest of this one, may have begun a job that this process can join.
    const bool was_leader = std::exchange(lease_, std::nullopt).has_value();
    const ElasticStatus status = read_status();
    const bool other = !was_leader && !status.ending && runs(status);
    return other && Clock::now() < start_deadline_ ? arrive() : outcome.code;
  }
  self_.newcomer = self_.newcomer && !outcome.caught_up;
  // Whatever went wrong for a rank that the job has left behind, it may join again.
  const bool failed = outcome.code != exit_code::kStopped && outcome.code != exit_code::kFinished;
  if (ended_job_ || !failed || !notes().succeeded()) {
    if (outcome.cause == Cause::kEnd) return outcome.code;
    if (outcome.cause == Cause::kSetUpFailed && self_.newcomer) return exit_code::kBadUsage;
  } else if (self_.newcomer && outcome.began_trainer) {
    log_.error("the job has gone on without this process, whose set-up has kept it waiting");
    return exit_code::kRestart;
  }
  fruitless_groups_ = outcome.stepped || outcome.cause != Cause::kLoss ? 0 : fruitless_groups_ + 1;
  return settle(std::nullopt, /*placed=*/false, outcome.cause == Cause::kSetUpFailed);
}

// Goes from meeting to meeting, until a group can form or the process must exit.
Membership::Next Membership::settle(std::optional<int> code, bool placed, bool objects) {
  for (; !code; placed = objects = false) {
    if (!placed) {
      if (!meet(objects || fruitless_groups_ > kMaxFruitlessGroups)) return exit_code::kFinished;
      code = find_place();
      if (code) break;
    }
    if (ending_) {
      code = save_and_end(*ending_);
    } else if (fetch_state()) {
      return group_options();
    } else {
      ++fruitless_groups_;
    }
  }
  return *code;
}

// Returns true once there is a later generation, or false if the job has finished.
bool Membership::meet(bool objects) {
  const GenerationNotes notes = this->notes();
  watch(roster_);
  if (held_.snapshot) {
    reception_.offer(held_.standing.name, {held_.snapshot, &held_.snapshot->states});
  }
  std::string posted;
  for (const auto began = Clock::now(); !notes.succeeded(); pause_since(began)) {
    MeetingView view{.self = id(),
                     .joiners = waiting_joiners(),
                     .ending = read_ending(notes),
                     .waited = Clock::now() - began,
                     .timeouts = launch_.timeouts};
    if (view.ending == exit_code::kFinished) return false;
    MemberReport own{.standing = held_.standing,
                     .gpu = self_.gpu,
                     .newcomer = self_.newcomer,
                     .leaving = stop_signalled(),
                     .objects = objects};
    bool known = true;
    for (const Member& member : roster_.members) {
      const std::string& other = member.contact.id;
      const Reach reach = view.reach[other] = reception_.reach(other);
      known = known && reach != Reach::kUnknown;
      if (reach == Reach::kAnswers) own.reaches.insert(other);
      if (auto report = read_report(notes, member)) view.reports[other] = std::move(*report);
    }
    if (!known) continue;
    if (std::exchange(posted, encode(own)) != posted) notes.post(report_note(self_), posted);
    view.reports[id()] = own;

    const std::optional<NextRoster> next = propose_next_roster(roster_, view);
    if (!next) continue;
    std::map<std::string, std::string> first_notes{{kRosterNote, encode(next->roster)}};
    if (next->ending) first_notes[kEndingNote] = std::to_string(*next->ending);
    if (auto lease = Lease::succeed(directory_.locate(), generation_, first_notes, hooks_)) {
      lease_ = std::move(lease);
      break;
    }
  }
  return true;
}

// Returns the exit code, unless the latest generation has a place for this process, or a later one.
std::optional<int> Membership::find_place() {
  const ElasticStatus status = read_status();
  if (status.roster && status.roster->rank_of(id())) {
    adopt(status);
    return std::nullopt;
  }
  reception_.offer("", nullptr);
  if (status.roster && status.roster->refused.contains(id())) {
    log_.error("the job goes on without this process, since its set-up has failed with it");
    return exit_code::kBadUsage;
  }
  if (stop_signalled()) {
    log_.info("left the job, which goes on");
    return exit_code::kStopped;
  }
  log_.warn("the job has gone on without this process");
  return await_admission();
}

void Membership::adopt(const ElasticStatus& status) {
  const auto stays = [&](const Member& member) {
    return status.roster->rank_of(member.contact.id).has_value();
  };
  if (!std::ranges::all_of(roster_.members, stays)) fruitless_groups_ = 0;
  roster_ = *status.roster;
  ending_ = status.ending;
  generation_ = status.generation;
  changed_ = true;
  watch(roster_);
  if (lease_ && lease_->generation() != generation_) lease_.reset();
}

// Whether the generation's group can no longer form.
bool Membership::is_broken() const {
  const GenerationNotes notes = this->notes();
  return notes.succeeded() || std::ranges::any_of(roster_.members, [&](const Member& member) {
           const Reach reach = reception_.reach(member.contact.id);
           return reach == Reach::kGone || reach == Reach::kSilent ||
                  notes.read(report_note(member));
         });
}

// Returns the exit code, unless the member who saves is lost.
std::optional<int> Membership::save_and_end(int code) {
  const auto saver = std::ranges::find_if(roster_.members, &Member::holds_state);
  if (saver != roster_.members.end() && saver->contact.id == id()) {
    log_.info("the job cannot go on; saving step {}", held_.snapshot->step);
    const CheckpointStore store(directory_.locate(),
                                {static_cast<int>(settings_.checkpoint.keep), generation_}, log_);
    BackgroundSaver(store, Seconds(settings_.timeout.save), log_).save(held_.snapshot);
    log_.info("step {} is saved", held_.snapshot->step);
    notes().post(kSavedNote, "");
  }
  // A launcher may end every rank once one has exited.
  for (const auto began = Clock::now(); saver != roster_.members.end(); pause_since(began)) {
    const Reach reach = reception_.reach(saver->contact.id);
    if (notes().read(kSavedNote)) break;
    if (reach == Reach::kGone || reach == Reach::kSilent || notes().succeeded()) return {};
  }
  return stop_signalled() ? exit_code::kStopped : code;
}

bool Membership::fetch_state() {
  const int rank = *roster_.rank_of(id());
  if (roster_.state.empty()) held_ = {};
  if (roster_.state.empty() || roster_.members[rank].holds_state) return true;
  std::vector<Contact> holders;
  for (const Member& member : roster_.members) {
    if (member.holds_state) holders.push_back(member.contact);
  }
  std::vector<Contact> near = holders;
  std::erase_if(near, [&](const Contact& holder) { return holder.node != self_.contact.node; });
  if (!near.empty()) holders = near;
  try {
    const auto began = Clock::now();
    const auto snapshot = std::make_shared<Snapshot>();
    snapshot->states = reception_.fetch(holders[rank % holders.size()], roster_.state);
    held_ = HeldState::of(snapshot);
    held_.standing.name = roster_.state;
    std::size_t bytes = 0;
    for (const auto& [name, state] : snapshot->states) bytes += state.size();
    log_.info("got step {} from a peer: {} bytes in {:.3f} s", snapshot->step, bytes,
              seconds_since(began));
    return true;
  } catch (const Error& error) {
    log_.warn("cannot get the state from a peer: {}", error.what());
    return false;
  }
}

GroupOptions Membership::group_options() const {
  GroupOptions options = launch_;
  options.rank = *roster_.rank_of(id());
  options.size = static_cast<int>(roster_.members.size());
  options.coordinator.reset();
  options.generation = generation_;
  options.launch_id = fmt::format("{} {}", generation_.load(), roster_.members[0].contact.id);
  options.cancelled = [] { return false; };  // it leaves at the first vote
  options.overtaken = [this] { return is_broken(); };
  return options;
}

}  // namespace limber
