#pragma once

#include <functional>
#include <map>

#include "limber/base/error.hpp"
#include "limber/base/internal/file_system.hpp"

namespace limber::test {

/// A disk in memory that knows what has been synced, and promises nothing about the rest.
class MemoryFileSystem final : public FileSystem {
 public:
  /// The disk after a power cut. `survives` decides, for each file's unsynced bytes and each
  /// unsynced change to a directory, whether it had happened to reach the disk.
  [[nodiscard]] MemoryFileSystem after_crash(const std::function<bool()>& survives) const {
    MemoryFileSystem disk;
    disk.root_ = recover(*root_, survives);
    return disk;
  }

  std::unique_ptr<WritableFile> create(const Path& path) override {
    if (exists(path)) throw Error(path.string() + " exists");
    const auto file = std::make_shared<Node>(Node{.directory = false});
    at(path.parent_path())->entries[path.filename()] = file;
    return std::make_unique<Writer>(file);
  }

  std::unique_ptr<ReadableFile> open(const Path& path) override {
    if (at(path)->directory) throw Error(path.string() + " is not a regular file");
    return std::make_unique<Reader>(at(path)->bytes);
  }

  void create_directory(const Path& path) override {
    at(path.parent_path())->entries.try_emplace(path.filename(), std::make_shared<Node>());
  }

  void sync_directory(const Path& path) override { at(path)->synced_entries = at(path)->entries; }

  bool rename(const Path& from, const Path& to) override {
    if (!list(to).empty()) return false;
    at(to.parent_path())->entries[to.filename()] = at(from);
    at(from.parent_path())->entries.erase(from.filename());
    return true;
  }

  void discard(const Path& path) override {
    for (const std::string& name : list(path)) discard(path / name);
    if (const auto parent = find(path.parent_path())) parent->entries.erase(path.filename());
  }

  std::vector<std::string> list(const Path& path) override {
    std::vector<std::string> names;
    if (const auto node = find(path)) {
      for (const auto& entry : node->entries) names.push_back(entry.first);
    }
    return names;
  }

  bool exists(const Path& path) override { return find(path) != nullptr; }

 private:
  struct Node;
  using NodePtr = std::shared_ptr<Node>;
  struct Node {
    bool directory = true;
    std::string bytes;
    std::size_t synced_bytes = 0;
    std::map<std::string, NodePtr> entries;
    std::map<std::string, NodePtr> synced_entries;
  };

  class Writer final : public WritableFile {
   public:
    explicit Writer(NodePtr file) : file_(std::move(file)) {}
    void append(std::string_view bytes) override { file_->bytes += bytes; }
    void sync_and_close() override { file_->synced_bytes = file_->bytes.size(); }

   private:
    NodePtr file_;
  };

  class Reader final : public ReadableFile {
   public:
    explicit Reader(std::string bytes) : bytes_(std::move(bytes)) {}
    [[nodiscard]] std::uint64_t size() const override { return bytes_.size(); }
    void read(std::span<char> buffer) override {
      if (buffer.size() > bytes_.size() - position_) throw Error("the file ends early");
      position_ += bytes_.copy(buffer.data(), buffer.size(), position_);
    }

   private:
    std::string bytes_;
    std::size_t position_ = 0;
  };

  static NodePtr recover(const Node& node, const std::function<bool()>& survives) {
    auto copy = std::make_shared<Node>(Node{.directory = node.directory, .bytes = node.bytes});
    if (!survives()) copy->bytes.resize(node.synced_bytes);
    copy->synced_bytes = copy->bytes.size();
    for (const auto& [name, child] : node.synced_entries) {
      const bool removed = !node.entries.contains(name);
      if (!removed || !survives()) copy->entries[name] = recover(*child, survives);
    }
    for (const auto& [name, child] : node.entries) {
      const bool added = !node.synced_entries.contains(name);
      if (added && survives()) copy->entries[name] = recover(*child, survives);
    }
    copy->synced_entries = copy->entries;
    return copy;
  }

  [[nodiscard]] NodePtr find(const Path& path) const {
    NodePtr node = root_;
    for (const Path& part : path.relative_path()) {
      const auto entry = node->entries.find(part);
      if (entry == node->entries.end()) return nullptr;
      node = entry->second;
    }
    return node;
  }

  [[nodiscard]] NodePtr at(const Path& path) const {
    if (auto node = find(path)) return node;
    throw Error(path.string() + " does not exist");
  }

  NodePtr root_ = std::make_shared<Node>();
};

}  // namespace limber::test
