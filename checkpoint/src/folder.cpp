#include "folder.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "limber/checkpoint/internal/checksum.hpp"
#include "limber/checkpoint/internal/manifest.hpp"

namespace limber::checkpoint {
namespace {

constexpr const char* kManifestFile = "manifest.json";
constexpr const char* kStatesFile = "states.bin";
// Small enough that a piece is still in cache between being copied and being hashed.
constexpr std::size_t kPieceBytes = std::size_t{256} << 10;

/// A checkpoint whose shards are known to tile its files exactly, so that no length in the
/// manifest can ask for more memory than the files hold.
struct OpenFolder {
  Manifest manifest;
  std::map<std::string, std::unique_ptr<ReadableFile>> files;
};

Manifest read_manifest(FileSystem& files, const std::filesystem::path& folder) {
  const auto file = files.open(folder / kManifestFile);
  if (file->size() > kMaxManifestBytes) {
    throw Error(
        fmt::format("the manifest is longer than the limit of {} bytes", kMaxManifestBytes));
  }
  std::string text(file->size(), '\0');
  file->read(text);
  return decode_manifest(text);
}

OpenFolder open_folder(FileSystem& files, const std::filesystem::path& folder) {
  OpenFolder open{.manifest = read_manifest(files, folder)};
  std::map<std::string, std::uint64_t> ends;
  for (const Manifest::State& state : open.manifest.states) {
    for (const Manifest::Shard& shard : state.shards) {
      auto& file = open.files[shard.file];
      if (!file) file = files.open(folder / shard.file);
      std::uint64_t& end = ends[shard.file];
      if (shard.offset != end) {
        throw Error(fmt::format("the manifest leaves a gap or an overlap in {}", shard.file));
      }
      if (shard.size > file->size() - end) {
        throw Error(fmt::format("{} has {} bytes, too few for state \"{}\"", shard.file,
                                file->size(), state.name));
      }
      end += shard.size;
    }
  }
  for (const auto& [name, file] : open.files) {
    if (file->size() != ends[name]) {
      throw Error(fmt::format("{} has {} bytes instead of {}", name, file->size(), ends[name]));
    }
  }
  return open;
}

/// Reads a shard and returns its checksum. Appends the bytes to `kept`, if given.
std::uint64_t read_shard(ReadableFile& file, std::uint64_t size, std::string* kept) {
  Checksum checksum;
  std::string scratch;
  std::string& buffer = kept != nullptr ? *kept : scratch;
  buffer.reserve(kept != nullptr ? buffer.size() + size : 0);
  while (size > 0) {
    const std::size_t length = std::min<std::uint64_t>(size, kPieceBytes);
    buffer.resize(kept != nullptr ? buffer.size() + length : length);
    const std::span<char> piece = std::span(buffer).last(length);
    file.read(piece);
    checksum.add(piece);
    size -= length;
  }
  return checksum.value();
}

}  // namespace

void write_folder(FileSystem& files, const std::filesystem::path& folder, const Snapshot& snapshot,
                  const PieceSource& more) {
  files.create_directory(folder);
  const auto states_file = files.create(folder / kStatesFile);
  Manifest manifest{.step = snapshot.step,
                    .epoch = snapshot.epoch,
                    .last_finite_step = snapshot.last_finite_step};
  std::uint64_t offset = 0;
  Checksum checksum;
  const auto append = [&](const std::string& name, std::string_view bytes) {
    if (manifest.states.empty() || manifest.states.back().name != name) {
      manifest.states.push_back({name, {{.file = kStatesFile, .offset = offset}}});
      checksum = Checksum();
    }
    for (std::size_t at = 0; at < bytes.size(); at += kPieceBytes) {
      const std::string_view piece = bytes.substr(at, kPieceBytes);
      checksum.add(piece);
      states_file->append(piece);
    }
    Manifest::Shard& shard = manifest.states.back().shards.back();
    shard.size += bytes.size();
    shard.checksum = checksum.value();
    offset += bytes.size();
  };
  for (const auto& [name, bytes] : snapshot.states) append(name, bytes);
  while (const auto piece = more ? more() : std::nullopt) append(piece->name, piece->bytes);
  const std::string text = encode_manifest(manifest);
  if (text.size() > kMaxManifestBytes) {
    throw Error(fmt::format("the manifest of {} states would pass the limit of {} bytes",
                            manifest.states.size(), kMaxManifestBytes));
  }
  const auto manifest_file = files.create(folder / kManifestFile);
  manifest_file->append(text);
  // Syncing only now lets a journalling file system commit both files at once.
  states_file->sync_and_close();
  manifest_file->sync_and_close();
  files.sync_directory(folder);
}

FolderContents read_folder(FileSystem& files, const std::filesystem::path& folder,
                           const std::function<bool(const std::string&)>& wanted) {
  const OpenFolder open = open_folder(files, folder);
  FolderContents contents{.snapshot = {.step = open.manifest.step, .epoch = open.manifest.epoch},
                          .last_finite_step = open.manifest.last_finite_step};
  for (const Manifest::State& state : open.manifest.states) {
    contents.names.push_back(state.name);
    std::string* const kept = wanted(state.name) ? &contents.snapshot.states[state.name] : nullptr;
    for (const Manifest::Shard& shard : state.shards) {
      if (read_shard(*open.files.at(shard.file), shard.size, kept) != shard.checksum) {
        throw Error(fmt::format("state \"{}\" does not match its checksum", state.name));
      }
      contents.bytes += shard.size;
    }
  }
  return contents;
}

void check_folder_outline(FileSystem& files, const std::filesystem::path& folder) {
  open_folder(files, folder);
}

bool has_checkpoint_files(FileSystem& files, const std::filesystem::path& folder) {
  return files.exists(folder / kManifestFile) && files.exists(folder / kStatesFile);
}

}  // namespace limber::checkpoint
