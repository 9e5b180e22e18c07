// Feeds the checkpoint reader. An input is a manifest, a zero byte, and the bytes of the states.

#include <cstdlib>

#include "checkpoint/memory_file_system.hpp"
#include "limber/checkpoint/internal/manifest.hpp"
#include "limber/checkpoint/internal/store.hpp"
#include "limber/checkpoint/internal/survey.hpp"

namespace {

using namespace limber;

const Snapshot& sample() {
  static const Snapshot snapshot{.step = 1, .states = {{"a%\xff", "first"}, {"b", "second"}}};
  return snapshot;
}

void check(bool holds) {
  if (!holds) std::abort();
}

void read_checkpoint(std::string_view manifest, std::string_view states) {
  test::MemoryFileSystem disk;
  const std::filesystem::path folder = "/job/checkpoints/gen-000001-step-0000000001-000";
  disk.create_directories(folder);
  disk.create(folder / "manifest.json")->append(manifest);
  disk.create(folder / "states.bin")->append(states);

  // Whatever the bytes, the reader gives a verdict rather than throwing.
  const CheckpointSurvey survey = survey_checkpoints("/job", {}, disk);
  check(survey.checkpoints.size() == 1 && survey.newest.has_value() == survey.refusal.empty());
  if (!survey.newest) return;
  check(survey.checkpoints[0].bytes <= states.size() + manifest.size());
  CheckpointStore copy("/copy", {}, {}, disk);
  copy.save(*survey.newest);
  check(copy.load_newest() == survey.newest);
}

/// A good checkpoint as an input, less the checksum line.
std::string good_input() {
  test::MemoryFileSystem disk;
  const auto folder = CheckpointStore("/job", {}, {}, disk).save(sample());
  const auto contents = [&](const char* name) {
    const auto file = disk.open(folder / name);
    std::string bytes(file->size(), '\0');
    file->read(bytes);
    return bytes;
  };
  const std::string manifest = contents("manifest.json");
  return manifest.substr(manifest.find('\n') + 1) + '\0' + contents("states.bin");
}

void read_input(std::string_view input) {
  const std::string_view manifest = input.substr(0, input.find('\0'));
  const std::string_view states = input.substr(std::min(input.size(), manifest.size() + 1));
  read_checkpoint(manifest, states);
  // No mutation keeps a checksum valid, so the parser behind it needs a sealed copy.
  read_checkpoint(seal_manifest(manifest), states);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  read_input(input);

  // The same input as an edit of a good checkpoint, so that no seed corpus is needed: two bytes of
  // position, one of length to remove, and the text to insert.
  if (size >= 3) {
    static const std::string good = good_input();
    read_input(std::string(good).replace((data[0] * 256 + data[1]) % good.size(), data[2],
                                         input.substr(3)));
  }
  return 0;
}
