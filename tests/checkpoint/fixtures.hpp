#pragma once

#include <gmock/gmock.h>

#include <mutex>

#include "limber/checkpoint/internal/store.hpp"
#include "limber/checkpoint/internal/survey.hpp"
#include "support/process.hpp"

namespace limber {

inline std::ostream& operator<<(std::ostream& out, const Snapshot& snapshot) {
  return out << "step " << snapshot.step << ", epoch " << snapshot.epoch << ", "
             << testing::PrintToString(snapshot.states);
}

}  // namespace limber

namespace limber::test {

using Path = std::filesystem::path;
using Steps = std::vector<std::int64_t>;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Every part of it depends on the step, so that a mixture of two is neither.
inline Snapshot snapshot_at(std::int64_t step) {
  const std::string text = std::to_string(step);
  return {.step = step,
          .epoch = static_cast<int>(step / 10),
          .states = {{"model", "weights of " + text}, {"optimizer", "momentum of " + text}}};
}

/// The steps of the checkpoints with that health, newest first.
inline Steps steps_in(const Path& directory, CheckpointHealth health = CheckpointHealth::kGood) {
  Steps steps;
  for (const auto& report : survey_checkpoints(directory, {.verify_all = true}).checkpoints) {
    if (report.health == health) steps.push_back(report.step);
  }
  return steps;
}

class LogCapture {
 public:
  Logger logger() {
    return {[this](LogLevel, std::string_view message) {
              const std::lock_guard lock(mutex_);
              text_.append(message) += '\n';
            },
            LogLevel::kInfo};
  }
  std::string text() {
    const std::lock_guard lock(mutex_);
    return text_;
  }

 private:
  std::mutex mutex_;
  std::string text_;
};

/// Calls a hook, with the operation's name, before each operation of another file system.
class HookedFileSystem final : public FileSystem {
 public:
  using Hook = std::function<void(std::string_view)>;

  /// For opening, reading, listing and looking for a path.
  using ReadHook = std::function<void(std::string_view, const Path&)>;

  HookedFileSystem(
      FileSystem& inner, Hook hook, ReadHook read_hook = [](auto&&...) {})
      : inner_(inner), hook_(std::move(hook)), read_hook_(std::move(read_hook)) {}

  std::unique_ptr<WritableFile> create(const Path& path) override {
    return std::make_unique<Writer>(before("create").create(path), hook_);
  }
  std::unique_ptr<ReadableFile> open(const Path& path) override {
    return std::make_unique<Reader>(before("open", path).open(path), path, read_hook_);
  }
  void create_directory(const Path& path) override { before("mkdir").create_directory(path); }
  void sync_directory(const Path& path) override { before("sync").sync_directory(path); }
  bool rename(const Path& from, const Path& to) override {
    return before("rename").rename(from, to);
  }
  void discard(const Path& path) override {
    // As in the real one, nothing is thrown from here: destructors call it.
    EXPECT_NO_THROW(hook_("discard"));
    inner_.discard(path);
  }
  std::vector<std::string> list(const Path& path) override {
    return before("list", path).list(path);
  }
  bool exists(const Path& path) override { return before("exists", path).exists(path); }

 private:
  class Writer final : public WritableFile {
   public:
    Writer(std::unique_ptr<WritableFile> inner, const Hook& hook)
        : inner_(std::move(inner)), hook_(hook) {}
    void append(std::string_view bytes) override {
      inner_->append(bytes.substr(0, bytes.size() / 2));
      hook_("write");
      inner_->append(bytes.substr(bytes.size() / 2));
    }
    void sync_and_close() override {
      hook_("sync");
      inner_->sync_and_close();
    }

   private:
    std::unique_ptr<WritableFile> inner_;
    const Hook& hook_;
  };

  class Reader final : public ReadableFile {
   public:
    Reader(std::unique_ptr<ReadableFile> inner, Path path, const ReadHook& hook)
        : inner_(std::move(inner)), path_(std::move(path)), hook_(hook) {}
    [[nodiscard]] std::uint64_t size() const override { return inner_->size(); }
    void read(std::span<char> buffer) override {
      hook_("read", path_);
      inner_->read(buffer);
    }

   private:
    std::unique_ptr<ReadableFile> inner_;
    Path path_;
    const ReadHook& hook_;
  };

  FileSystem& before(std::string_view operation, const Path& path) {
    read_hook_(operation, path);
    return before(operation);
  }

  FileSystem& before(std::string_view operation) {
    hook_(operation);
    return inner_;
  }

  FileSystem& inner_;
  Hook hook_;
  ReadHook read_hook_;
};

}  // namespace limber::test
