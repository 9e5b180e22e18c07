// The manual's code is code that the build compiles, and its links lead somewhere.

#include <gmock/gmock.h>

#include <cctype>
#include <set>
#include <sstream>
#include <vector>

#include "support/scratch.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> files_in(std::string_view folder, std::string_view extension) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(source_path(folder))) {
    if (entry.path().extension() == extension) files.push_back(entry.path());
  }
  return files;
}

std::vector<fs::path> pages() {
  std::vector<fs::path> all = files_in("docs", ".md");
  all.push_back(source_path("README.md"));
  all.push_back(source_path("CONTRIBUTING.md"));
  return all;
}

std::vector<std::string> all_between(const std::string& text, std::string_view open,
                                     std::string_view close) {
  std::vector<std::string> found;
  for (std::size_t at = text.find(open); at != std::string::npos; at = text.find(open, at)) {
    at += open.size();
    found.push_back(text.substr(at, text.find(close, at) - at));
  }
  return found;
}

std::string unindented(const std::string& code) {
  std::istringstream lines(code);
  std::string result;
  for (std::string line; std::getline(lines >> std::ws, line);) result += line + '\n';
  return result;
}

// The names under which GitHub lets a link point at a page's headings.
std::set<std::string> anchors_of(const fs::path& page) {
  std::set<std::string> anchors;
  for (const std::string& heading : all_between(read_file(page), "\n##", "\n")) {
    std::string anchor;
    for (const unsigned char letter : heading.substr(heading.find(' ') + 1)) {
      if (letter == ' ' || letter == '-') anchor += '-';
      if (std::isalnum(letter) || letter == '_') anchor += static_cast<char>(std::tolower(letter));
    }
    anchors.insert(anchor);
  }
  return anchors;
}

TEST(Docs, ShowOnlyCodeThatIsCompiled) {
  std::string compiled;
  for (const char* folder : {"examples", "tests"}) {
    for (const char* kind : {".cpp", ".hpp"}) {
      for (const fs::path& file : files_in(folder, kind)) compiled += unindented(read_file(file));
    }
  }
  int samples = 0;
  for (const fs::path& page : pages()) {
    for (const std::string& sample : all_between(read_file(page), "```cpp\n", "```")) {
      EXPECT_NE(compiled.find(unindented(sample)), std::string::npos) << page << '\n' << sample;
      ++samples;
    }
  }
  EXPECT_GE(samples, 3);
}

TEST(Docs, LinkToFilesAndHeadingsThatExistAndTheReadmeToEveryPage) {
  const std::string readme = read_file(source_path("README.md"));
  for (const fs::path& page : pages()) {
    for (const std::string& link : all_between(read_file(page), "](", ")")) {
      const bool lambda = link.empty() || link.find(' ') != std::string::npos;
      if (lambda || link.starts_with("https://")) continue;
      const std::size_t hash = link.find('#');
      const fs::path target = hash == 0 ? page : page.parent_path() / link.substr(0, hash);
      EXPECT_TRUE(fs::exists(target)) << page << " links to " << link;
      if (hash != std::string::npos) {
        EXPECT_THAT(anchors_of(target), testing::Contains(link.substr(hash + 1))) << page;
      }
    }
    if (page.filename() != "README.md") {
      EXPECT_THAT(readme, testing::HasSubstr("(" + fs::relative(page, source_path(".")).string()));
    }
  }
}

std::string single_spaced(const std::string& text) {
  std::istringstream words(text);
  std::string result;
  for (std::string word; words >> word;) result += word + ' ';
  return result;
}

TEST(Docs, ShowEachFoldersRoomsInOrder) {
  const std::string page = single_spaced(read_file(source_path("docs/architecture.md")));
  int folders = 0;
  for (const auto& entry : fs::directory_iterator(source_path("."))) {
    const fs::path rooms = entry.path() / "src/rooms.txt";
    if (!fs::exists(rooms)) continue;
    EXPECT_THAT(page, testing::HasSubstr(entry.path().filename().string() + "/src/ " +
                                         single_spaced(read_file(rooms))));
    ++folders;
  }
  EXPECT_GE(folders, 3);
}

}  // namespace
}  // namespace limber::test
