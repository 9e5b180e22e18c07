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
    if (table.empty()) options.groups.require_a_match();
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

// Two values of a column on the same allocation, which share no batch size.
std::string apart(const std::string& column, const std::string& first, const std::string& second) {
  return column + ",GPUs,local_bsz,step_time\n" + first + ",1,128,1\n" + first + ",1,256,2\n" +
         second + ",1,16,0.4\n" + second + ",1,32,0.8\n";
}

TEST(PublishedTable, GroupsNeedNotShareAConfiguration) {
  for (const char* column : {"Chip", "GPU SKU", "Instance", "machine", "Model variant", "config",
                             "testedModelFamily", "interconnect"}) {
    expect_refused(apart(column, "new", "old"), "tells groups apart");
  }
  expect_refused(apart("where", "1xA100-80GB", "Tesla V100"), "tells groups apart");
  for (const std::string& text :
       {apart("GPU memory", "31 GB", "9 GB"), apart("GPU util", "97%", "60%"),
        apart("machine", "node01", "node02"), apart("comment", "second day", "first day"),
        apart("GPU", "A100", "NVIDIA a100"), apart("GPU", "A100", "")}) {
    EXPECT_EQ(Read(text).table.size(), 4) << text;
  }
}

TEST(PublishedTable, NumbersAndBlanksCanNameGroups) {
  for (const std::string& text :
       {two_groups("model_id", "1", "2", 3), two_groups("runtime", "v4", "v5", 3),
        two_groups("grid", "1", "2", 3), two_groups("gpu_type", "", "T4", 3),
        two_groups("flags", "", "--amp", 0.5)}) {
    expect_refused(text, "tells groups apart");
  }
  EXPECT_EQ(Read(two_groups("gpu_type", "", "T4", 3), {{{"gpu_type="}, {}}})
                .table.at({1, 1, 8})
                .optim_step_time,
            8);
  const std::string log =
      two_groups("note", "", "warm-up", 9) + ",1,1,8,8\n,1,1,16,16\n,1,1,32,32\n";
  EXPECT_EQ(Read(log).table.at({1, 1, 8}).optim_step_time, 16);
}

TEST(PublishedTable, AColumnThatDescribesTheAllocationIsNoGroup) {
  const auto table = [](const std::string& column, const std::string& one, const std::string& two) {
    return column + ",nodes,GPUs,local_bsz,step_time\n" + one + ",1,1,8,1\n" + one + ",1,1,16,2\n" +
           two + ",2,4,8,2\n" + two + ",2,4,16,3\n";
  };
  for (const std::string& text :
       {table("interconnect", "NVLink", "InfiniBand"), table("backend", "none", "nccl"),
        table("device", "1x A100", "4x A100"), table("GPU", "T4", "4xT4"),
        table("instance_type", "p3.2xlarge", "p3.8xlarge"), table("config", "single", "multi")}) {
    EXPECT_EQ(Read(text).table.size(), 4) << text;
  }
  expect_refused(table("device", "1x A100", "4x V100"), "tells groups apart");
  expect_refused(table("model", "1.3B", "13B"), "tells groups apart");
}

TEST(PublishedTable, FindsAThroughputsUnitWhereverItIsStated) {
  const std::string header = "GPUs,local_bsz,throughput\n";
  const std::string with_unit = "GPUs,local_bsz,throughput,unit\n";
  for (const std::string& text :
       {"Throughput in images/s per GPU\n" + header + "4,8,16", header + ",,per GPU\n4,8,16",
        with_unit + "4,8,16,images/s/GPU", with_unit + "4,8,2,it/s",
        "Batch 8 per GPU over 100 Gb/s\n" + header + "4,8,64",
        std::string("Per-GPU throughput\nGPUs,local_bsz,images/s\n4,8,16"),
        std::string("Also in tokens/s\nGPUs,local_bsz,samples/s\n4,8,64"),
        std::string("GPUs,local_bsz,step_time,unit\n4,8,500,ms")}) {
    EXPECT_EQ(Read(text).table.at({1, 4, 8}).optim_step_time, 0.5) << text;
  }
  for (const char* title : {"Throughput in tokens/s per GPU", "# TFLOP/s", "Images/s per node",
                            "In thousands of images per second"}) {
    expect_refused(title + ("\n" + header) + "4,8,16", "line 1: the title gives throughput");
  }
  expect_refused(with_unit + "4,8,16,tokens/s", R"(line 2: throughput is in "tokens/s")");
  expect_refused(header + ",,TFLOPS\n4,8,16", R"(line 2: throughput is in "TFLOPS")");
  expect_refused(header + "4,8,16\nThroughput is per GPU", "line 3: this note changes the unit");
  expect_refused("GPUs,local_bsz,samples/s,unit\n4,8,2,it/s", "the unit of its heading");
}

TEST(PublishedTable, NodesAreReadOrRefusedButNeverDropped) {
  const auto table = [](const std::string& columns, const std::string& cells) {
    return columns + ",GPUs,local_bsz,step_time\n" + cells + ",16,8,1\n";
  };
  for (const std::string& text :
       {table("Nodes used", "2"), table("compute nodes", "2"), table("host_count", "2"),
        table("VMs", "2"), table("num_servers", "2"), table("hosts,instances", "2,16")}) {
    EXPECT_THAT(Read(text).table, ElementsAre(Key(ProfileKey{2, 16, 8}))) << text;
  }
  expect_refused(table("pods", "2"), R"(the column "pods" is "2", so the row may span nodes)");
  expect_refused(table("nodelist", "n[1-2]"), "may span nodes");
  expect_refused(table("cards per node", "8"), "may span nodes");
  EXPECT_THAT(Read(table("pods", "16"), {.replicas_per_node = 8}).table,
              ElementsAre(Key(ProfileKey{2, 16, 8})));
  EXPECT_THAT(Read(table("pods,host,cores per node", "1,3,96")).table,
              ElementsAre(Key(ProfileKey{1, 16, 8})));
}

TEST(PublishedTable, AccumulationIsNeverPassedOver) {
  for (const char* columns : {"local_bsz,grad_accum", "global_batch,grad_accumulation_steps",
                              "global_batch,GAS", "local_bsz,accumulate_grad_batches"}) {
    const std::string header = "GPUs," + std::string(columns) + ",step_time\n";
    expect_refused(header + "1,64,4,1", "a step that accumulates");
    EXPECT_THAT(Read(header + "1,64,1,1\n1,64,off,1").table,
                ElementsAre(Key(ProfileKey{1, 1, 64})));
  }
  EXPECT_THAT(Read("GPUs,local_bsz,global_batch,step_time\n2,8,64,1").notes,
              Contains(HasSubstr("the global batch shows accumulation")));
}

TEST(PublishedTable, BandwidthIsNoBatchSize) {
  expect_refused("GPUs,batch,GB/s,step_time\n1,8,90,1", "local_bsz is missing");
  EXPECT_EQ(Read("GPUs,local_bsz,GB/s,samples/s\n1,8,90,4").table.at({1, 1, 8}).optim_step_time, 2);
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
