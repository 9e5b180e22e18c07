#include "tables/timing_table.hpp"

#include <gmock/gmock.h>

#include <fstream>
#include <random>
#include <sstream>

#include "limber/base/error.hpp"
#include "support/scratch.hpp"

namespace limber {
namespace {

using namespace std::string_literals;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

const std::string kHeader = "num_nodes,num_replicas,local_bsz,step_time,sync_time\n";
const std::string kRows = "1,1,32,0.0248,0\n2,8,1024,1.457,0.035\n";

const ProfileTable kExpected{
    {{1, 1, 32},
     {.optim_count = 1, .optim_step_time = 0.0248, .optim_step_time_sqr = 0.0248 * 0.0248}},
    {{2, 8, 1024},
     {.optim_count = 1,
      .optim_step_time = 1.457,
      .optim_sync_time = 0.035,
      .optim_step_time_sqr = 1.457 * 1.457}}};

ProfileTable read(const std::string& text, std::vector<std::string>* notes = nullptr) {
  std::istringstream input(text);
  ProfileTable table;
  std::vector<std::string> found = read_timing_table(input, table);
  if (notes != nullptr) *notes = std::move(found);
  return table;
}

std::string widened(const std::u32string& text, int bytes, bool big_endian) {
  std::string result;
  for (const char32_t code : text) {
    for (int i = 0; i < bytes; ++i) {
      result += static_cast<char>(code >> 8 * (big_endian ? bytes - 1 - i : i));
    }
  }
  return result;
}

void expect_refused(const std::string& text, const char* message) {
  EXPECT_THAT([&] { read(text); }, ThrowsMessage<UsageError>(HasSubstr(message)));
}

TEST(TimingTable, ReadsTheSameRowsInEveryForm) {
  const std::vector<std::string> forms{
      kHeader + kRows,
      "\xef\xbb\xbf" + kHeader + "1,1,32,0.0248,0\r\n2,8,1024,1.457,0.035\r\n\x1a",
      "Nodes,GPUs,Local Batch Size,Step Time (s),Sync Time (s)\r1,1,32,.0248,\r2,8,1024,1.457,.035",
      "sep=;\nnodes;replicas;localBsz;stepTime;syncTime\n1;1;32;0,0248;0\n2;8;1.024;1,457;0,035\n",
      "nodes\treplicas\tlocal_bsz\tstep_time_ms\tsync [\xb5s]\n1\t1\t32\t24.8\tn/a\n"s +
          "2\t8\t1,024\t1,457.0\t35 000\n",
      kHeader + "1,1,32,\"0,0248\",0\n2,8,1\u00a0024,\"1,457\",\"0,035\"\n",
      kHeader + ",,samples,ms,ms\n1,1,32,24.8,0\n2,8,1024,1457,35\n",
      kHeader + "1,1,32,24.8 ms,-\n2,8,1024,1.457s,35000\u03bcs\n",
      kHeader + " +1 ,'1,=\"32\",2.48E-2,0.0,,\n2.0,\uff18,1.024e3,1.457,0.035\n",
      ",note,sync_time,step_time,local_bsz,placement\n0,\"a, \"\"b\"\"\nc\",0,0.0248,32.0,1\n"s +
          "#1,5\" disk,0.035,1.457,1024.0,53\n",
      "Step times by nodes, replicas and batch\n\n,,,\n" + kHeader + "Cluster A\n" + kRows +
          "Total,9,1056,1.4818,0.035\nAverage,,,0.74,0.01\n#4,4,8,1,0\nExported 2026-01-05\n",
      "| nodes | replicas | local batch | step time | sync time |\n|--|--|--|--:|--:|\n"s +
          "| 1 | 1 | 32 | 0.0248 | 0 |\n| 2 | 8 | 1024 | 1.457 | 0.035 |\n",
      "  nodes  replicas  local_bsz  step_time  sync_time\n      1  1  32  0.0248  0\n"s +
          "      2  8  1024  1.457  0.035  \n",
      kHeader + "1,1,32,0.0248,0\nsync_ms,step_ms,local_bsz,placement\n35,1457,1024,44\n",
      "# of nodes,n_gpus,\"micro\nbatch\",mean step time in seconds,sync_time\n" + kRows,
      "node,gpus,num_workers,syncs,step_ms," + kHeader + "a,T4,4,9,25,1,1,32,0.0248,0\n" +
          "b,T4,4,9,1457,2,8,1024,1.457,0.035\n",
      "nodes,replicas,local_bsz,step_time_mean,sync_time_avg,step_time_std,gpus,workers\n" + kRows,
      "nnodes,world_size,per_device_train_batch_size,s/it,allreduce time (sec/step)\n" + kRows,
      "nodes,replicas,local_bsz,Step (s),Sync (s)\n" + kRows,
      "All times in ms\n" + kHeader + "1,1,32,24.8,0\n2,8,1024,1.457 s,35\n",
      "Run in US East (5 ms apart), done in minutes\n" + kHeader + kRows,
      "Sampled in ms\nnodes,replicas,local_bsz,step_s,sync_time\n" + kRows,
      "# nodes replicas local_bsz step_time sync_time\n1 1 32 0.0248 0\n2 8 1024 1.457 0.035\n",
      "# nodes replicas local_bsz step_time sync_time\n1 1 1 32 .0248 0\n2 2 8 1024 1.457 .035\n",
      "  nodes replicas local_bsz step_time sync_time\n0 1 1 32 .0248 0\n1 2 8 1024 1.457 .035\n",
  };
  for (const std::string& form : forms) {
    ProfileTable table;
    EXPECT_NO_THROW(table = read(form)) << form;
    EXPECT_TRUE(table == kExpected) << form;
  }
}

TEST(TimingTable, ReadsWideEncodingsOfAnyLength) {
  const std::u32string text = U"nodes\treplicas\tlocal_bsz\tstep (\u00b5s)\tsync (ms)\n" +
                              std::u32string(140'000, U'\n') +
                              U"1\t1\t32\t24800\t0\r\n2\t8\t1\u202f024\t1457000\t35";
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(read(widened(U"\ufeff" + text, 2, big_endian)), kExpected);
    EXPECT_EQ(read(widened(U"\ufeff" + text, 4, big_endian)), kExpected);
    EXPECT_EQ(read(widened(text, 2, big_endian)), kExpected);
  }
}

TEST(TimingTable, ReadsPastALoneSurrogateButNeverDropsItFromANumber) {
  const std::u32string top = U"\ufeffnote,nodes,replicas,local_bsz,step_time,sync_time\n";
  for (const char32_t half : {0xd83d, 0xde00}) {
    for (const int bytes : {2, 4}) {
      for (const bool big_endian : {false, true}) {
        const std::u32string in_notes =
            top + half + U",1,1,32,0.0248,0\n" + half + U",2,8,1024,1.457,0.035\n";
        EXPECT_EQ(read(widened(in_notes, bytes, big_endian)), kExpected);
        expect_refused(widened(top + U",1,1,3" + half + U"2,0.0248,0\n", bytes, big_endian),
                       R"(line 2: local_bsz is "3\xef\xbf\xbd2")");
      }
    }
  }
}

TEST(TimingTable, IgnoresALastCodeUnitThatIsCutShort) {
  const std::string plain = kHeader + kRows;
  const std::u32string text = U"\ufeff" + std::u32string(plain.begin(), plain.end());
  for (const int bytes : {2, 4}) {
    for (const bool big_endian : {false, true}) {
      std::string cut = widened(text + U"9", bytes, big_endian);
      cut.pop_back();
      EXPECT_EQ(read(cut), kExpected);
    }
  }
}

TEST(TimingTable, SaysWhatItIgnored) {
  std::vector<std::string> notes;
  read("nodes,replicas,local_bsz,step_time,sync_time (%),\x1b[2J\n1,2,8,1,40\n# slow\n", &notes);
  EXPECT_THAT(notes, ElementsAre(R"x(ignored the columns "sync_time (%)", "\x1b[2J")x",
                                 HasSubstr("1 line of comments, captions or totals, from line 3")));
  read("Timings [ms]\nnodes,gpus,replicas,local_bsz,step_time\n1,T4,2,8,1\n", &notes);
  EXPECT_THAT(notes, ElementsAre("ignored the columns \"gpus\"", HasSubstr("title on line 1")));
}

TEST(TimingTable, ReadsRawCounters) {
  const ProfileTable table = read(
      "num_nodes,num_replicas,local_bsz,accum_count,accum_step_time,optim_count,optim_step_time,"
      "optim_sync_time,optim_update_time,data_wait_time,accum_step_time_sqr,optim_step_time_sqr\n"
      "1,2,3,4,5.5,6,7.5,0.8,9e-05,1,11,12\n1,1,1,0,0,0,0,0,0,0,0,0\n");
  EXPECT_EQ(table,
            (ProfileTable{{{1, 2, 3}, {4, 5.5, 6, 7.5, 0.8, 9e-5, 1, 11, 12}}, {{1, 1, 1}, {}}}));
}

TEST(TimingTable, AddsUpRepeatedRowsWithoutDilutingTheSyncTime) {
  const ProfileTable table =
      read("nodes,replicas,local_bsz,step_time,sync_time,steps\n1,2,8,2,,10\n1,2,8,4,1,30\n");
  const ProfileRow& row = table.at({1, 2, 8});
  EXPECT_EQ(row.optim_count, 40);
  EXPECT_EQ(row.optim_step_time, 140);
  EXPECT_EQ(row.optim_sync_time, 40);
}

TEST(TimingTable, SetsAsideRareStraysAmongRepeatedLines) {
  std::vector<std::string> notes;
  const auto mean_of = [&](int lines, int slow_lines) {
    std::string text = kHeader;
    for (int line = 0; line < lines; ++line) text += line < slow_lines ? "1,1,8,11\n" : "1,1,8,1\n";
    const ProfileRow row = read(text, &notes).at({1, 1, 8});
    return row.optim_step_time / static_cast<double>(row.optim_count);
  };
  EXPECT_EQ(mean_of(3, 1), 1);
  EXPECT_EQ(mean_of(100, 5), 1);
  EXPECT_THAT(notes, ElementsAre(ContainsRegex("ignored 5 lines .* from line 2")));
  EXPECT_EQ(mean_of(100, 10), 2);
  EXPECT_EQ(mean_of(2, 1), 6);
  EXPECT_THAT(notes, IsEmpty());
  EXPECT_EQ(read(kHeader + "1,1,8,0.01\n1,1,8,1\n1,1,8,1.5\n").at({1, 1, 8}).optim_step_time, 2.5);
}

TEST(TimingTable, KeepsEveryLineOfManyConfigurations) {
  std::string text = kHeader;
  for (int batch = 1; batch <= 140'000; ++batch) text += "1,1," + std::to_string(batch) + ",1\n";
  const ProfileTable table = read(text + "1,1,1,1\n");
  EXPECT_EQ(table.size(), 140'000);
  EXPECT_EQ(table.at({1, 1, 1}).optim_count, 2);
  EXPECT_EQ(table.at({1, 1, 2}).optim_count, 1);
}

TEST(TimingTable, RefusalsNameTheLineTheColumnAndTheCause) {
  const std::string top = kHeader + "1,1,8,0.5,0\r\n\n";
  expect_refused("", "there is no text");
  expect_refused(kRows, "there is no header");
  expect_refused("title\n" + kHeader, "no data rows under the header on line 2");
  expect_refused("nodes,replicas,batch_size,step_time\n",
                 "line 1: the column local_bsz is missing");
  expect_refused("nodes,replicas,local_bsz,step_time (h)\n", "column step_time is missing");
  expect_refused("placement,local_bsz,optim_step_time\n", "column optim_count is missing");
  expect_refused("nodes,gpus,workers,local_bsz,step_time\n", "two columns name num_replicas");
  expect_refused(top + "3,2,8,1,0", "line 4: num_nodes is \"3\", but must be at most num_replicas");
  expect_refused(top + "1,1,12B,1,0", "line 4: local_bsz is \"12B\", but must be a whole number");
  expect_refused(top + "1,1,1.5,1,0", "must be a whole number");
  expect_refused(top + "1,1,1.024,1,0", "must be a whole number");
  expect_refused(top + "1,0,8,1,0", "num_replicas is \"0\", but must be at least 1");
  expect_refused(top + "1,3e9,8,1,0", "must be at most 2147483647");
  expect_refused(top + "#REF!,1,8,1,0", "num_nodes is \"#REF!\"");
  expect_refused(top + "1,1,8,\u22120.07,0", "step_time is \"-0.07\", but must not be negative");
  expect_refused(top + "1,1,8,0,0", "step_time is \"0\", but must be above 0");
  expect_refused(top + "1,1,8", "step_time is empty");
  expect_refused(top + "1,1,8,inf,0", "step_time is \"inf\", but must be a number");
  expect_refused(top + "1,1,8,1e999,0", "must be a number");
  expect_refused(top + "1,1,8,1.2.3,0", "must be a number");
  expect_refused(top + "1,1,8,1,5%", "sync_time is \"5%\"");
  expect_refused(top + "1,1,8,0,5,0,1", "line 4 has 7 cells, but the header has 5");
  expect_refused(top + "1;1;8;0.5;0", "line 4: num_nodes is");
  expect_refused(top + "1,1,8,\"1\n1,1,9,1", "line 4: a quote is never closed");
  expect_refused("placement,local_bsz,step_ms\n1,8,3 s\n", "must be in the unit of its heading");
  expect_refused("placement,local_bsz,step_time\n402,8,3\n", "line 2: placement is \"402\"");
  expect_refused("placement\tlocal_bsz\tstep_ms\n1\t8\t1,250\n", "a fraction or thousands");
  expect_refused("placement\tlocal_bsz\tstep_ms\n1\t8,000\t1\n", "without a thousands mark");
  expect_refused("PK\3\4", "a workbook");
  expect_refused(R"({"profile": []})", "this is JSON");
  expect_refused("nodes replicas local_bsz step_time\n1 1 8 2 fast\n", "line 2 has 5 cells");
}

TEST(TimingTable, RefusesWhatIsPastItsLimits) {
  expect_refused(kHeader + std::string(2 << 20, '1'), "line 2 is longer than the limit");

  const test::Scratch scratch;
  test::write_file(scratch / "huge.csv", kHeader + kRows);
  std::filesystem::resize_file(scratch / "huge.csv", kMaxTableBytes + 1);
  std::ifstream huge(scratch / "huge.csv");
  ProfileTable table;
  EXPECT_THAT([&] { read_timing_table(huge, table); },
              ThrowsMessage<UsageError>(HasSubstr("limit of 256 MiB")));
  EXPECT_TRUE(table.empty());

  std::string rows = "placement,local_bsz\n";
  for (std::size_t i = 0; i <= kMaxTableKeys; ++i) rows += "1,1\n";
  std::istringstream many(rows);
  std::vector<std::string> notes;
  EXPECT_THAT([&] { read_key_table(many, notes); },
              ThrowsMessage<UsageError>(HasSubstr("limit of 1048576 configurations")));
}

TEST(KeyTable, KeepsOrderAndRepeats) {
  std::istringstream input("local_bsz;placement;step_time\n2.048;124;?\n8.000;1.111\n2.048;124\n");
  std::vector<std::string> notes;
  EXPECT_THAT(read_key_table(input, notes),
              ElementsAre(ProfileKey{3, 7, 2048}, ProfileKey{4, 4, 8000}, ProfileKey{3, 7, 2048}));
}

TEST(TimingTable, DamagedTextIsReadOrRefused) {
  constexpr std::string_view kBytes = "0019,,;\t\n\r\"'#.-+eE |s=\xff\xa0";
  std::mt19937 random(5);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text = kHeader + kRows;
    for (int edits = 1 + trial % 6; edits > 0; --edits) {
      const std::size_t start = trial % 4 == 0 ? 0 : kHeader.size();
      const std::size_t position = start + random() % (text.size() - start);
      const std::size_t removed = random() % 3;
      text.replace(position, removed, 1, kBytes[random() % kBytes.size()]);
    }
    try {
      for (const auto& [key, row] : read(text)) {
        EXPECT_TRUE(key.num_nodes >= 1 && key.num_nodes <= key.num_replicas && key.local_bsz >= 1 &&
                    row.optim_step_time > 0 && row.optim_step_time < 1e40)
            << text;
      }
    } catch (const UsageError&) {
      ++refused;
    }
  }
  EXPECT_TRUE(refused > 1000 && refused < 2900) << refused;
}

}  // namespace
}  // namespace limber
