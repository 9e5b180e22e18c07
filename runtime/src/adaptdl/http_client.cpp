// Only Beast's parser is used: it needs no shared library, and compiles far sooner than its
// streams.

#include "adaptdl/http_client.hpp"

#include <algorithm>
#include <utility>  // Boost 1.74's Asio needs it first

#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "common/environment.hpp"

namespace limber {
namespace {

namespace http = boost::beast::http;
using Stream = boost::asio::ip::tcp::iostream;

constexpr std::size_t kMaxReplyBytes = std::size_t{1} << 20;

bool is_plain(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
         (letter >= '0' && letter <= '9') ||
         std::string_view("-._~/").find(letter) != std::string_view::npos;
}

HttpReply read_reply(Stream& stream) {
  http::response_parser<http::string_body> parser;
  parser.eager(true);
  parser.body_limit(kMaxReplyBytes);
  std::string unparsed;
  for (std::size_t received = 0; !parser.is_done();) {
    boost::system::error_code error;
    if (stream.peek() != Stream::traits_type::eof()) {
      for (; stream.rdbuf()->in_avail() > 0; ++received) {
        unparsed.push_back(static_cast<char>(stream.get()));
      }
      unparsed.erase(0, parser.put(boost::asio::buffer(unparsed), error));
    } else if (stream.error() == boost::asio::error::eof && parser.is_header_done()) {
      parser.put_eof(error);
    } else {
      throw Error(stream.error().message());
    }
    if (received > kMaxReplyBytes) throw Error("its reply is longer than the limit of 1 MiB");
    if (error && error != http::error::need_more) throw Error(error.message());
  }
  return {parser.get().result_int(), std::move(parser.get().body())};
}

}  // namespace

HttpUrl parse_http_url(std::string_view field, std::string_view text) {
  constexpr std::string_view kScheme = "http://";
  const auto check = [&](bool holds) {
    require(holds, field, fmt::format("\"{}\"", text), "be http://host[:port][/path]");
  };
  check(text.starts_with(kScheme));
  std::string_view rest = text.substr(kScheme.size());
  check(std::ranges::all_of(rest, [](char letter) {
    return is_plain(letter) || letter == ':' || letter == '[' || letter == ']' || letter == '%';
  }));
  while (rest.ends_with('/')) rest.remove_suffix(1);

  const std::string authority(rest.substr(0, rest.find('/')));
  HttpUrl url{authority, authority, "80", std::string(rest.substr(authority.size()))};
  const std::size_t colon = authority.rfind(':');
  if (colon != std::string::npos && !authority.ends_with(']')) {
    url.host = authority.substr(0, colon);
    url.port = authority.substr(colon + 1);
    check(parse_number<std::uint16_t>(fmt::format("the port of {}", field), url.port) != 0);
  }
  if (url.host.starts_with('[') && url.host.ends_with(']')) {
    url.host = url.host.substr(1, url.host.size() - 2);
  }
  check(!url.host.empty());
  return url;
}

std::string escape_path(std::string_view path) {
  std::string escaped;
  for (const char letter : path) {
    escaped += is_plain(letter) ? std::string(1, letter)
                                : fmt::format("%{:02X}", static_cast<unsigned char>(letter));
  }
  return escaped;
}

HttpReply exchange(const HttpUrl& server, const HttpRequest& request) {
  Stream stream;
  stream.expires_at(deadline_after(request.timeout));
  stream.connect(server.host, server.port, boost::asio::ip::resolver_base::flags());
  stream << fmt::format(
                "{} {}{} HTTP/1.1\r\nHost: {}\r\nConnection: close\r\n"
                "Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{}",
                request.method, server.path, request.target, server.authority, request.json.size(),
                request.json)
         << std::flush;
  if (!stream) throw Error(stream.error().message());
  return read_reply(stream);
}

}  // namespace limber
