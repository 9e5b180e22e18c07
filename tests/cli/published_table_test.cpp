// Tables as people publish them: other columns than Limber's own, and several groups in one.

#include <gmock/gmock.h>

#include <sstream>

#include "limber/base/error.hpp"
#include "tables/timing_table.hpp"

namespace limber {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;
using ::testing::ThrowsMessage;

struct Read {
  explicit Read(const std::string& text, TableOptions options = {}) {
    std::istringstream input(text);
    notes = read_timing_table(input, table, options);
  }

  ProfileTable table;
  std::vector<std::string> notes;
};

void expect_refused(const std::string& text, const std::string& message,
                    const std::vector<std::string>& where = {}) {
  EXPECT_THAT([&] { Read(text, {{where, {}}}); }, ThrowsMessage<UsageError>(HasSubstr(message)))
      << text;
}

// Two values of a column at three configurations, the second slower by a factor.
std::string two_groups(const std::string& column, const std::string& first,
                       const std::string& second, double slower, int second_replicas = 1) {
  std::ostringstream text;
  text << column << ",nodes,replicas,local_bsz,step_time\n";
  for (const int batch : {8, 16, 32}) {
    text << first << ",1,1," << batch << ',' << batch << '\n';
    text << second << ",1," << second_replicas << ',' << batch << ',' << batch * slower << '\n';
  }
  return text.str();
}

TEST(PublishedTable, ReadsEachStandInAndSaysWhatItAssumed) {
  const ProfileTable plain = Read("nodes,replicas,local_bsz,step_time\n2,8,32,0.125\n").table;
  for (const auto& [text, note] : std::vector<std::pair<std::string, std::string>>{
           {"nodes,GPUs,Global batch size,step_time\n2,8,256,0.125", "global one over"},
           {"nodes,GPUs,total_batch,grad_accum,step_ms\n2,8,250,1,125", "global one over"},
           {"Nodes,GPUs/node,local_bsz,step_time\n2,4,32,0.125", "nodes times"},
           {"GPUs,nproc_per_node,local_bsz,step_time\n8,4,32,0.125", "fill one node"},
           {"nodes,GPUs,local_bsz,Throughput\n2,8,32,2048 img/s", "whole job's"},
           {"nodes;GPUs;GBS;images/sec\n2;8;256;2.048,0", "whole job's"},
           {"placement,local_bsz,global_bsz,train_samples_per_second\n44,32,256,2048", "whole"},
           {"placement,local_bsz,Throughput (seq/s)\n,,seq/s\n44,32,2048", "whole job's"},
           {"placement,local_bsz,Speed\uff08img/s\uff09\n44,32,2048", "whole job's"},
           {"placement,local_bsz,samples/s/GPU\n44,32,256", "one replica's"},
           {"placement,local_bsz,Per-GPU throughput (img/s)\n44,32,256", "one replica's"},
           {"placement,local_bsz,it/s\n44,32,8", "steps a second"},
           {"placement,local_bsz,samples/s,global batch,step_time\n44,32,?,9,0.125",
            R"(ignored the columns "samples/s", "global batch")"}}) {
    const Read read(text);
    EXPECT_EQ(read.table, plain) << text;
    EXPECT_THAT(read.notes, Contains(HasSubstr(note))) << text;
  }
}

TEST(PublishedTable, GpusAloneAreOneNodeUnlessToldOtherwise) {
  const std::string text = "# GPUs,local_bsz,step_time\n4,8,1\n12,8,2\nAverage,8,1.5\n";
  EXPECT_THAT(Read(text).table, ElementsAre(Key(ProfileKey{1, 4, 8}), Key(ProfileKey{1, 12, 8})));
  EXPECT_THAT(Read(text).notes, Contains(HasSubstr("on one node")));
  EXPECT_THAT(Read(text, {.replicas_per_node = 8}).table,
              ElementsAre(Key(ProfileKey{1, 4, 8}), Key(ProfileKey{2, 12, 8})));
}

TEST(PublishedTable, RefusesWhatHasNoOneReading) {
  expect_refused("GPUs,batch_size,step_time\n1,8,1", "local_bsz or global_batch_size");
  expect_refused("nodes,local_bsz,step_time\n1,8,1", "num_replicas is missing");
  expect_refused("GPUs,local_bsz,Throughput (tokens/s)\n1,8,1", "but not tokens");
  expect_refused("GPUs,local_bsz,images\n1,8,1", "step_time is missing");
  expect_refused("GPUs,local_bsz,throughput\n,,tokens/s\n1,8,1", "line 2: throughput is");
  expect_refused("GPUs,local_bsz,throughput\n1,8,9 tokens/s", "line 2: throughput is");
  expect_refused("GPUs,local_bsz,throughput\n1,8,0", "must be above 0");
  expect_refused("GPUs,global_batch,step_time\n8,4,1", "must be at least 8");
  expect_refused("GPUs,global_batch,grad_accum,step_time\n2,64,4,1", "a step that accumulates");
  expect_refused("GPUs,local_bsz,global_batch,samples/s\n2,8,64,1", "a step that accumulates");
  expect_refused("nodes,GPUs per node,local_bsz,step_time\n70000,70000,8,1", "at most 2147483647");
}

TEST(PublishedTable, GroupsAreRefusedByTheirHeadingOrByTheirTimes) {
  for (const std::string& text :
       {two_groups("GPU", "A100", "T4", 1, 2), two_groups("GPU", "3090", "4090", 1, 2),
        two_groups("Model name", "bert", "gpt", 1), two_groups("seq_len", "128", "512", 1, 2),
        two_groups("setup", "old", "new", 1.2), two_groups("width", "1", "2", 0.5),
        two_groups("run", "resnet18", "resnet50", 2)}) {
    expect_refused(text,
                   "the column \"" + text.substr(0, text.find(',')) + "\" tells groups apart");
  }
  expect_refused(two_groups("", "a", "b", 2), R"(--where "column 1=a")");
}

TEST(PublishedTable, RepeatsAreNoGroups) {
  for (const std::string& text :
       {two_groups("run", "1", "2", 1.5), two_groups("trial_id", "a", "b", 1.5),
        two_groups("date", "2026-01-05", "2026-01-06", 1.5), two_groups("host", "ant", "bee", 1.03),
        two_groups("device", "cuda:0", "cuda:1", 1), two_groups("model", "bert", "bert", 1.5)}) {
    EXPECT_EQ(Read(text).table.at({1, 1, 8}).optim_count, 2) << text;
  }
}

TEST(PublishedTable, ConditionsPickRowsBeforeTheyAreParsed) {
  const std::string text = two_groups("Model", "1.3B", "13B", 2) + "70B,1,1,8,OOM\n,1,1,8,1\n";
  const Read picked(text, {{{"model=13b", "local_bsz=8", "local_bsz=16"}, {}}});
  EXPECT_EQ(picked.table.size(), 2);
  EXPECT_EQ(picked.table.at({1, 1, 8}).optim_step_time, 16);
  EXPECT_THAT(picked.notes, Contains(HasSubstr("kept the 2 of 8 rows")));
  EXPECT_THAT(picked.notes, Contains(HasSubstr("if its cells were merged")));
  expect_refused(text, R"(no row meets --where; "model" holds "", "1.3B", "13B")", {"model=7B"});
  expect_refused(text, R"(--where names the column "gpu", but the header has "Model")", {"gpu=T4"});
  expect_refused(text, "must be COLUMN=VALUE", {"13B"});
}

}  // namespace
}  // namespace limber
