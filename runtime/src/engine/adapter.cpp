#include "limber/runtime/internal/adapter.hpp"

#include "common/agreement.hpp"
#include "engine/job_core.hpp"
#include "engine/step_engine.hpp"

namespace limber {

std::int64_t StepView::number() const {
  return engine_->step_number();
}

std::int64_t StepView::pieces() const {
  return engine_->layout().pieces();
}

bool StepView::is_first() const {
  return engine_->micro_number() == 0;
}

bool StepView::is_last() const {
  return engine_->is_last();
}

double StepView::weight() const {
  return engine_->weight();
}

std::uint64_t StepView::seed() const {
  return engine_->seed();
}

std::uint64_t StepView::update_seed() const {
  return engine_->update_seed();
}

UpdateScaling StepView::scaling() const {
  return engine_->scaling();
}

JobView::JobView(Job& job) : core_(&core_of(job)) {}

ControlPlane& JobView::plane() const {
  return core_->job.plane;
}

Phase JobView::phase() const {
  return core_->stops.phase();
}

const Logger& JobView::job_log() const {
  return core_->job.job_log;
}

bool JobView::regrouped() const {
  return core_->job.regrouped;
}

bool JobView::before_saved_point() const {
  return core_->replay.pending();
}

bool JobView::after_step() const {
  return core_->marks.source() == Marks::Source::kAfterStep;
}

std::size_t JobView::once_count() const {
  return core_->job.record.done_once.size();
}

bool JobView::checks_divergence() const {
  return core_->job.plane.size() > 1 && core_->job.settings.check.divergence != "off";
}

bool JobView::has_urgent_vote() const {
  return core_->stops.has_urgent_vote();
}

void JobView::check_alive() const {
  core_->stops.check_alive();
}

void JobView::require_same_on_all_ranks(
    const std::string& what, const std::vector<std::pair<std::string, std::string>>& fields) const {
  limber::require_same_on_all_ranks(plane(), what, fields);
}

void JobView::add(const std::shared_ptr<StepCompanion>& companion) const {
  core_->participants.add(companion);
}

std::unique_ptr<GradientBuffer>& buffer_of(Gradients& gradients) {
  return core_of(gradients).buffer;
}

}  // namespace limber
