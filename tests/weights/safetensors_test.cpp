#include "limber/checkpoint/internal/safetensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>

#include "checkpoint/memory_file_system.hpp"
#include "support/process.hpp"
#include "weights/files.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TensorInfo tensor(const std::string& name, std::string_view dtype,
                  const std::vector<std::int64_t>& shape) {
  return {name, dtype_with_file_name(dtype).value(), shape};
}

std::string with_length(std::uint64_t length, std::string_view rest) {
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(rest);
}

std::string file_of(std::string_view header, std::size_t data_bytes) {
  return with_length(header.size(), header) + std::string(data_bytes, 'x');
}

/// A file of one tensor, "w".
std::string file_with(std::string_view dtype, std::string_view shape, std::string_view offsets,
                      std::size_t data_bytes) {
  return file_of(
      fmt::format(R"({{"w":{{"dtype":{},"shape":{},"data_offsets":{}}}}})", dtype, shape, offsets),
      data_bytes);
}

std::string bytes_entry(std::string_view name, int begin, int end) {
  return fmt::format(R"("{}":{{"dtype":"U8","shape":[{}],"data_offsets":[{},{}]}})", name,
                     end - begin, begin, end);
}

std::string file_of_two(const std::string& first, const std::string& second, int data_bytes) {
  return file_of("{" + first + "," + second + "}", data_bytes);
}

class Safetensors : public testing::Test {
 protected:
  void expect_refusal(std::string_view problem) const {
    EXPECT_THAT([&] { SafetensorsReader{path}; },
                ThrowsMessage<UsageError>(AllOf(HasSubstr(path), HasSubstr(std::string(problem)))));
  }

  void write_one(const std::string& values, FileSystem& files = FileSystem::real()) const {
    write_safetensors(
        path, {tensor("w", "U8", {std::ssize(values)})},
        [&](std::size_t /*index*/) { return std::string_view(values); }, files);
  }

  Scratch scratch;
  fs::path path = scratch / "model.safetensors";
};

TEST_F(Safetensors, WritesAPaddedHeaderThenTheWidestElementsFirst) {
  const std::vector<std::string> values = {"abc", "01234567", ""};
  write_safetensors(path, {tensor("a", "U8", {3}), tensor("b", "I64", {}), tensor("c", "F32", {0})},
                    [&](std::size_t index) { return std::string_view(values[index]); });
  const std::string header =
      R"({"__metadata__":{"format":"pt"},"a":{"data_offsets":[8,11],"dtype":"U8","shape":[3]},)"
      R"("b":{"data_offsets":[0,8],"dtype":"I64","shape":[]},)"
      R"("c":{"data_offsets":[8,8],"dtype":"F32","shape":[0]}})";
  EXPECT_EQ(read_file(path), with_length(192, fmt::format("{:192}01234567abc", header)));
  EXPECT_THAT(FileSystem::real().list(scratch.path()), ElementsAre("model.safetensors"));
}

TEST_F(Safetensors, ReadsWhatOtherWritersMayWrite) {
  const std::string header =
      R"({ "__metadata__": null, "late": {"dtype":"U8","shape":[2],"data_offsets":[1,3],"x":{}},)" +
      bytes_entry("empty", 1, 1) + "," + bytes_entry("\\u00e9arly", 0, 1) + "}  \n";
  write_file(path, with_length(header.size(), header + "abc"));
  EXPECT_THAT(contents_of(path), ElementsAre("éarly U8[1] a", "empty U8[0] ", "late U8[2] bc"));

  write_file(path, file_of("{}", 0));
  EXPECT_THAT(contents_of(path), ElementsAre());
}

TEST_F(Safetensors, SkipsTensorsThatAreNotAskedFor) {
  constexpr int kLong = 600'001;
  write_file(
      path,
      file_of_two(bytes_entry("a", 0, kLong), bytes_entry("b", kLong, kLong + 2), kLong) + "ok");
  std::string values(2, '\0');
  SafetensorsReader(path).read(1, values);
  EXPECT_EQ(values, "ok");
}

TEST_F(Safetensors, RefusesABadHeader) {
  const std::string entry = bytes_entry("w", 0, 4);
  const std::vector<std::pair<std::string, std::string_view>> cases = {
      {"", "has 0 bytes"},
      {"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"},
      {with_length(~std::uint64_t{0}, "{}"), "cannot hold a header"},
      {with_length(3, "{}"), "cannot hold a header of 3"},
      {file_of("", 0), "not a JSON object"},
      {file_of("[]", 0), "not a JSON object"},
      {file_of(std::string("{}\0junk", 7), 0), "not a JSON object"},
      {file_of("{" + entry, 4), "not valid JSON"},
      {file_of("{}{}", 0), "not valid JSON at byte 3"},
      {file_of("{" + bytes_entry("\xff", 0, 4) + "}", 4), "not valid JSON"},
      {file_of(R"({"__metadata__":{"a":1}})", 0), "not an object of strings"},
      {file_of(R"({"__metadata__":["a"]})", 0), "not an object of strings"},
      {file_of_two(entry, entry, 4), R"(lists "w" twice)"},
      {file_with(R"("I8","dtype":"U8")", "[4]", "[0,4]", 4), R"("w" has "dtype" twice)"},
      {file_with(R"("U8")", "[1e999]", "[0,4]", 4), "out of range"},
  };
  for (const auto& [bytes, problem] : cases) {
    write_file(path, bytes);
    expect_refusal(problem);
  }
}

TEST_F(Safetensors, RefusesABadTensorByName) {
  const std::string ones = fmt::format("[{}]", fmt::join(std::vector(65, 1), ","));
  const std::vector<std::pair<std::string, std::string_view>> cases = {
      {file_of(R"({"w":7})", 0), R"("w" needs "dtype")"},
      {file_of(R"({"w":[]})", 0), R"("w" needs "dtype")"},
      {file_of(R"({"w\u001b":{}})", 0), R"("w\u001b" needs "dtype")"},
      {file_of(R"({"w":{"dtype":"U8"}})", 0), R"("w" needs "shape")"},
      {file_with("4", "[1]", "[0,4]", 4), R"("w" needs "dtype")"},
      {file_with(R"("F33")", "[1]", "[0,4]", 4), R"("w" has the unknown dtype "F33")"},
      {file_with(R"("F32")", "1", "[0,4]", 4), R"("w" needs "shape")"},
      {file_with(R"("F32")", "[-1,-1]", "[0,4]", 4), R"("w" needs "shape")"},
      {file_with(R"("F32")", "[1.0]", "[0,4]", 4), R"("w" needs "shape")"},
      {file_with(R"("F32")", "[9223372036854775808]", "[0,0]", 0), R"("w" needs "shape")"},
      {file_with(R"("F32")", "[4611686018427387905]", "[0,4]", 4), R"("w" has the impossible)"},
      {file_with(R"("U8")", "[0,4294967296,4294967296]", "[0,0]", 0), R"("w" has the impossible)"},
      {file_with(R"("U8")", ones, "[0,1]", 1), R"("w" has 65 dimensions)"},
      {file_with(R"("F32")", "[1]", "[-4,0]", 4), R"("w" needs "data_offsets")"},
      {file_with(R"("F32")", "[1]", "[4]", 4), R"("w" are not a begin and an end)"},
      {file_with(R"("F32")", "[1]", "[4,0]", 4), R"("w" are not a begin and an end)"},
      {file_with(R"("F32")", "[2,3]", "[0,4]", 4), R"("w" is F32[2, 3], which takes 24 bytes)"},
      {file_with(R"("F32")", "[1]", "[2,6]", 6), R"(2 bytes before tensor "w")"},
      {file_with(R"("F32")", "[1]", "[0,4]", 3), R"(truncated: tensor "w")"},
      {file_with(R"("F32")", "[1]", "[0,4]", 5), "last 1 bytes belong to no tensor"},
      {file_of_two(bytes_entry("v", 0, 4), bytes_entry("w", 5, 8), 8), R"(before tensor "w")"},
      {file_of_two(bytes_entry("v", 0, 4), bytes_entry("w", 3, 8), 8),
       R"("w" overlaps tensor "v")"},
      {file_of_two(bytes_entry("v", 0, 4), bytes_entry("w", 0, 4), 4),
       R"("w" overlaps tensor "v")"},
  };
  for (const auto& [bytes, problem] : cases) {
    write_file(path, bytes);
    expect_refusal(problem);
  }
}

TEST_F(Safetensors, RefusesEveryTruncationAndWhatIsNoFile) {
  write_one("values");
  for (std::uintmax_t size = fs::file_size(path); size-- > 0;) {
    fs::resize_file(path, size);
    expect_refusal(size < 8 ? "too few" : "truncated");
  }
  fs::remove(path);
  expect_refusal("No such file");
  fs::create_directory(path);
  expect_refusal("not a regular file");
}

TEST_F(Safetensors, RefusesALyingHeaderInLittleMemory) {
  const auto peak_kib = [] {
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  Process child(
      [&] {
        const auto before = peak_kib();
        write_file(path, with_length(100'000'001, "{"));
        fs::resize_file(path, 100'000'009);
        expect_refusal("longer than the limit");
        write_file(path, file_with(R"("U8")", "[200000000]", "[0,200000000]", 4));
        expect_refusal(R"(truncated: tensor "w")");
        write_file(path, file_of(R"({"w":)" + std::string(2'000'000, '['), 0));
        expect_refusal(R"("w" is too long)");
        EXPECT_LT(peak_kib() - before, 64 << 10);
        return 0;
      },
      {});
  EXPECT_EQ(child.wait(), 0) << child.out() << child.err();
}

TEST_F(Safetensors, AFailedWriteLeavesTheOldFileAlone) {
  write_one("old");
  Process child(
      [&] {
        std::signal(SIGXFSZ, SIG_IGN);
        const rlimit limit{4096, 4096};
        ::setrlimit(RLIMIT_FSIZE, &limit);
        EXPECT_THAT([&] { write_one(std::string(5000, 'x')); },
                    ThrowsMessage<Error>(AllOf(HasSubstr(path), HasSubstr("too large"))));
        return 0;
      },
      {});
  EXPECT_EQ(child.wait(), 0) << child.out() << child.err();
  EXPECT_THAT(contents_of(path), ElementsAre("w U8[3] old"));
  EXPECT_THAT(FileSystem::real().list(scratch.path()), ElementsAre("model.safetensors"));
}

TEST_F(Safetensors, AWrittenFileSurvivesAPowerCut) {
  MemoryFileSystem disk;
  disk.create_directories(scratch.path());
  write_one("new", disk);
  MemoryFileSystem after = disk.after_crash([] { return false; });
  EXPECT_THAT(contents_of(path, after), ElementsAre("w U8[3] new"));
}

TEST_F(Safetensors, DoesNotReplaceWhatIsNoFile) {
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  EXPECT_THAT([&] { write_one("x"); }, ThrowsMessage<UsageError>(HasSubstr("not a regular file")));
  EXPECT_TRUE(fs::is_fifo(path));
}

TEST_F(Safetensors, DoesNotWriteWhatCouldNotBeRead) {
  const auto refuses = [&](const std::vector<TensorInfo>& tensors, const char* problem) {
    EXPECT_THAT([&] { write_safetensors(path, tensors, [](std::size_t) { return "x"; }); },
                ThrowsMessage<Error>(HasSubstr(problem)));
  };
  refuses({tensor("w", "U8", {}), tensor("w", "U8", {})}, R"("w", but must differ)");
  refuses({tensor("__metadata__", "U8", {})}, "reserves");
  refuses({tensor("\xff", "U8", {})}, "be UTF-8");
  refuses({tensor("w", "U8", {2})}, R"("w" has 1 bytes instead of 2)");
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

}  // namespace
}  // namespace limber::test
