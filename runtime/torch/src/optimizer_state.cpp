#include "optimizer_state.hpp"

#include <fmt/ranges.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <iterator>

namespace limber {
namespace {

namespace optim = torch::optim;

// In the first format, a group is its rate and its parameters' optional fields. In this one, those
// fields are followed by an optional MomentHistory.
constexpr std::uint32_t kFormatWithHistory = 2;
// A group begins with a GroupRecord, and each parameter has a history and a GradientForm.
constexpr std::uint32_t kFormatWithRecords = 3;

constexpr std::string_view kBeforeSizes = " with groups of ";

enum class Field : std::uint8_t { kUndefined, kLikeParameter, kSparse };

struct FieldWriter {
  void operator()(std::int64_t count) const { archive(count); }
  void operator()(const at::Tensor& tensor) const {
    if (!tensor.defined()) {
      archive(Field::kUndefined);
      return;
    }
    archive(tensor.is_sparse() ? Field::kSparse : Field::kLikeParameter);
    tensor.is_sparse() ? ArchiveWriter(context, out).write(tensor)
                       : save_tensor(context.job, tensor, out);
  }

  const CodecContext& context;
  cereal::BinaryOutputArchive& archive;
  std::ostream& out;
};

struct FieldReader {
  void operator()(std::int64_t& count) const { archive(count); }
  void operator()(at::Tensor& tensor) const {
    const auto field = read<Field>(archive);
    if (field == Field::kSparse) {
      tensor = ArchiveReader({context.job, at::kCPU}, in).read_tensor();
      if (!parameter.is_cpu()) tensor = tensor.to_dense().to(parameter.device());
    } else if (field == Field::kLikeParameter) {
      tensor = at::empty_like(parameter.detach());
      load_tensor(context.job, tensor, in);
    }
  }

  const CodecContext& context;
  cereal::BinaryInputArchive& archive;
  std::istream& in;
  const at::Tensor& parameter;
};

// LibTorch neither saves a scheduler's count nor shows it to any but a subclass.
struct SchedulerAccess : optim::LRScheduler {
  static unsigned& count(optim::LRScheduler& scheduler) {
    return scheduler.*&SchedulerAccess::step_count_;
  }
};

std::vector<std::size_t> parse_sizes(const std::string& text) {
  std::vector<std::size_t> sizes;
  std::istringstream numbers(text);
  for (std::size_t size = 0; numbers >> size; numbers.ignore()) sizes.push_back(size);
  return sizes;
}

}  // namespace

std::string OptimizerState::Header::outline() const {
  return fmt::format("{}{}{} parameters", kind, kBeforeSizes, fmt::join(sizes, ", "));
}

OptimizerState::OptimizerState(const CodecContext& context, const std::string& model,
                               ModuleState& module, OptimizerDriver& driver,
                               optim::LRScheduler* scheduler)
    : context_(context),
      runtime_(context.job),
      model_(model),
      module_(module),
      driver_(driver),
      optimizer_(driver.optimizer()),
      scheduler_(scheduler),
      groups_(context, model, module, optimizer_) {}

OptimizerState::Header OptimizerState::present_header() const {
  Header header{.format = kFormatWithRecords,
                .kind = class_of(optimizer_),
                .early = std::min(groups_.early(), optimizer_.param_groups().size()),
                .by_subclass = driver_.is_subclass()};
  kinds::with_kind_of(optimizer_, [&]<class Kind>(Kind /*kind*/) { header.kind = Kind::kName; });
  for (const auto& group : optimizer_.param_groups()) header.sizes.push_back(group.params().size());
  return header;
}

CodecContext OptimizerState::context_with_parameters(std::size_t groups) const {
  CodecContext context = context_;
  Sieve sieve;
  for (const auto& group : std::span(optimizer_.param_groups()).first(groups)) {
    for (const at::Tensor& parameter : group.params()) {
      if (sieve.admits(parameter)) context.parameters.push_back(parameter);
    }
  }
  return context;
}

void OptimizerState::withhold_late_entries() {
  withholds_ = withholds_ && runtime_.before_saved_point();
  const auto& groups = optimizer_.param_groups();
  for (std::size_t at = groups_.early(); withholds_ && at < groups.size(); ++at) {
    for (const at::Tensor& parameter : groups[at].params()) {
      const auto entry = optimizer_.state().find(parameter.unsafeGetTensorImpl());
      if (entry == optimizer_.state().end()) continue;
      withheld_.emplace_back(entry->first, std::move(entry->second));
      optimizer_.state().erase(entry);
    }
  }
}

void OptimizerState::release_entries() {
  for (auto& [key, entry] : std::exchange(withheld_, {}))
    optimizer_.state()[key] = std::move(entry);
}

void OptimizerState::catch_up() {
  groups_.merge_repeats();
  module_.restore_added();
  release_entries();
  if (awaited_ && optimizer_.param_groups().size() > awaited_->group) {
    const Awaited awaited = *awaited_;
    std::istringstream in(awaited.bytes);
    load_groups(awaited.header, awaited.group, in);
  }
  groups_.note_late_groups();
  withhold_late_entries();
}

void OptimizerState::enter_loop() {
  catch_up();
  groups_.enter_loop();
}

void OptimizerState::require_whole() {
  catch_up();
  if (awaited_ && (context_.job.resumed() || awaited_->header.by_subclass)) {
    throw UsageError(fmt::format(
        "model \"{0}\": the checkpoint has a parameter group {1}, which this launch has not added. "
        "Only the program can, so let it do so in every launch, as in if (epoch >= first && "
        "optimizer.param_groups().size() == {1})",
        model_, awaited_->group));
  }
  if (awaited_) {
    runtime_.job_log().info("model \"{}\" starts without parameter group {} and any later ones",
                            model_, awaited_->group);
  }
  awaited_.reset();
  module_.stop_awaiting();
}

void OptimizerState::check_savable() {
  if (std::exchange(checked_, true) || !driver_.is_subclass() || context_.job.directory().empty()) {
    return;
  }
  if (const auto doubt = SubclassState(context_, optimizer_).check_savable()) {
    runtime_.job_log().warn("model \"{}\": the optimizer {} {}", model_, class_of(optimizer_),
                            *doubt);
  }
}

void OptimizerState::save_parameter(const Header& header, const at::Tensor& parameter,
                                    std::ostream& out) const {
  cereal::BinaryOutputArchive archive(out);
  const bool has_fields =
      !header.by_subclass && optimizer_.state().count(parameter.unsafeGetTensorImpl()) > 0;
  archive(has_fields);
  if (has_fields) {
    kinds::with_kind_of(optimizer_, [&]<class Kind>(Kind /*kind*/) {
      const FieldWriter write{context_, archive, out};
      std::apply([&](auto&... fields) { (write(fields), ...); },
                 Kind::fields(*find_state<typename Kind::State>(optimizer_, parameter)));
    });
  }
  if (header.format == kFormatWithRecords || (has_fields && header.format == kFormatWithHistory)) {
    const std::optional<MomentHistory> history = driver_.moment_scaling().history(parameter);
    archive(history.has_value());
    if (history) archive(*history);
  }
  if (header.format == kFormatWithRecords) archive(driver_.form_of(parameter));
}

void OptimizerState::load_parameter(const Header& header, const at::Tensor& parameter,
                                    std::istream& in) {
  cereal::BinaryInputArchive archive(in);
  const bool has_fields = read<bool>(archive);
  if (has_fields) {
    kinds::with_kind_of(optimizer_, [&]<class Kind>(Kind /*kind*/) {
      auto state = std::make_unique<typename Kind::State>();
      const FieldReader fill{context_, archive, in, parameter};
      std::apply([&](auto&... fields) { (fill(fields), ...); }, Kind::fields(*state));
      optimizer_.state()[parameter.unsafeGetTensorImpl()] = std::move(state);
    });
  }
  if ((header.format == kFormatWithRecords ||
       (has_fields && header.format == kFormatWithHistory)) &&
      read<bool>(archive)) {
    driver_.moment_scaling().restore(parameter, read<MomentHistory>(archive));
  }
  if (header.format == kFormatWithRecords) driver_.set_form(parameter, read<GradientForm>(archive));
}

void OptimizerState::save(std::ostream& out) {
  release_entries();
  const auto withhold_again = c10::make_scope_exit([this] { withhold_late_entries(); });
  cereal::BinaryOutputArchive archive(out);
  const Header header = awaited_ ? awaited_->header : present_header();
  const std::uint64_t count = scheduler_ == nullptr ? 0 : SchedulerAccess::count(*scheduler_);
  archive(header.format, header.outline(), count);
  if (header.format == kFormatWithRecords) archive(header.early, header.by_subclass);
  const auto& groups = optimizer_.param_groups();
  for (std::size_t at = 0; at < groups.size(); ++at) {
    GroupRecord record = groups_.record(at);
    header.format == kFormatWithRecords ? archive(record) : archive(record.current.rate);
    for (const at::Tensor& parameter : groups[at].params()) save_parameter(header, parameter, out);
  }
  if (awaited_) {
    out << awaited_->bytes;
  } else if (header.by_subclass) {
    SubclassState(context_with_parameters(groups.size()), optimizer_).save(out);
  }
}

void OptimizerState::load(std::istream& in) {
  cereal::BinaryInputArchive archive(in);
  const Header present = present_header();
  Header header{.format = read_format(archive, kFormatWithRecords)};
  const auto outline = read<std::string>(archive);
  const std::size_t kind_ends = std::min(outline.rfind(kBeforeSizes), outline.size());
  header.kind = outline.substr(0, kind_ends);
  if (header.kind != present.kind) expect_same(outline, present.outline());
  header.sizes = parse_sizes(outline.substr(kind_ends + kBeforeSizes.size()));
  const auto count = static_cast<unsigned>(read<std::uint64_t>(archive));
  header.early = present.early;
  if (header.format == kFormatWithRecords) archive(header.early, header.by_subclass);
  if (header.early > present.sizes.size()) expect_same(outline, present.outline());

  if (scheduler_ != nullptr) SchedulerAccess::count(*scheduler_) = count;
  withheld_.clear();
  if (!header.by_subclass) optimizer_.state().clear();
  driver_.moment_scaling() = {};
  groups_.begin_load(header.sizes.size(), header.early);
  load_groups(header, 0, in);
  groups_.note_late_groups();
  withholds_ = true;
  withhold_late_entries();
}

void OptimizerState::load_groups(const Header& header, std::size_t from, std::istream& in) {
  cereal::BinaryInputArchive archive(in);
  const auto& groups = optimizer_.param_groups();
  GroupRecord record;
  for (std::size_t at = from; at < header.sizes.size(); ++at) {
    const std::streampos start = in.tellg();
    header.format == kFormatWithRecords ? archive(record) : archive(record.current.rate);
    // A fresh job that starts from another's state adds its own groups, in its own time.
    if (at == groups.size() && !(context_.job.resumed() && groups_.rebuild(record))) {
      in.seekg(start);
      awaited_ = {header, at, {std::istreambuf_iterator<char>(in), {}}};
      return;
    }
    if (groups[at].params().size() != header.sizes[at]) {
      expect_same(header.outline(), present_header().outline());
    }
    groups_.restore(at, record);
    for (const at::Tensor& parameter : groups[at].params()) load_parameter(header, parameter, in);
  }
  if (header.by_subclass) {
    SubclassState(context_with_parameters(header.sizes.size()), optimizer_)
        .load(in, /*spare_options=*/!record.current.options.empty(), driver_.trainable().sparse);
  }
  awaited_.reset();
}

}  // namespace limber
