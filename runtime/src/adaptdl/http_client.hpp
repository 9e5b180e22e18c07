#pragma once

#include <string>
#include <string_view>

#include "limber/base/internal/time.hpp"

namespace limber {

struct HttpUrl {
  std::string authority;  ///< The host and port as they were written.
  std::string host;
  std::string port;
  std::string path;  ///< Without a final slash.
};

/// Throws a UsageError that names `field` unless `text` is http://host[:port][/path].
HttpUrl parse_http_url(std::string_view field, std::string_view text);

/// Percent-encodes all but slashes and the characters that mean nothing in a URL.
std::string escape_path(std::string_view path);

struct HttpRequest {
  std::string method;
  std::string target;  ///< Follows the URL's path.
  std::string json;
  Seconds timeout{5};  ///< For everything but the system's look-up of the name.
};

struct HttpReply {
  unsigned status = 0;
  std::string body;
};

/// One request on a connection of its own. Throws an Error if no whole reply comes.
HttpReply exchange(const HttpUrl& server, const HttpRequest& request);

}  // namespace limber
