// The connections between the ranks of one communicator: Unix sockets, which never block once they stand.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <system_error>

namespace stand_in {

// Messages are filed by a label that holds all that both ends must agree on. So one that does not match is
// never found, and the operation hangs.
class Link {
 public:
  explicit Link(int socket = -1) : socket_(socket) {}  // without a socket, it leads back to this rank
  Link(const Link&) = delete;
  ~Link() { disconnect(); }

  void send(const std::string& label, const std::string& payload) {
    size_t sizes[] = {label.size(), payload.size()};
    if (!closed) {
      (socket_ < 0 ? incoming_ : outgoing_) += std::string(reinterpret_cast<char*>(sizes), sizeof sizes) + label + payload;
    }
  }

  std::optional<std::string> take(const std::string& label) {
    auto message = inbox_.extract(label);
    return message ? std::optional(std::move(message.mapped())) : std::nullopt;
  }

  std::string await(const std::string& label) {
    for (;; usleep(1000)) {
      pump();
      if (auto payload = take(label)) return *payload;
    }
  }

  bool flushed() const { return outgoing_.empty(); }

  void pump() {
    if (socket_ >= 0) transfer();
    size_t sizes[2], start = 0;
    while (incoming_.size() - start >= sizeof sizes) {
      std::memcpy(sizes, incoming_.data() + start, sizeof sizes);
      size_t label = start + sizeof sizes, end = label + sizes[0] + sizes[1];
      if (incoming_.size() < end) break;
      inbox_[incoming_.substr(label, sizes[0])] = incoming_.substr(label + sizes[0], sizes[1]);
      start = end;
    }
    incoming_.erase(0, start);
  }

  void disconnect() {
    if (socket_ >= 0) close(socket_);
    socket_ = -1;
    closed = true;
    outgoing_.clear();
  }

  bool closed = false;
  bool remote = false;  // on another host, as NCCL_HOSTID has it

 private:
  void transfer() {
    ssize_t count = ::send(socket_, outgoing_.data(), outgoing_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count > 0) outgoing_.erase(0, count);
    char buffer[1 << 16];
    while ((count = recv(socket_, buffer, sizeof buffer, MSG_DONTWAIT)) > 0) incoming_.append(buffer, count);
    if (count == 0 || errno == ECONNRESET) disconnect();
  }

  int socket_;
  std::string outgoing_, incoming_;
  std::map<std::string, std::string> inbox_;
};

using Links = std::map<int, std::shared_ptr<Link>>;

// Blocks, with no time-out, until all of `ranks` have come.
inline Links meet(const std::string& id, int me, const std::vector<int>& ranks) {
  auto at = [&](auto call, int socket, int rank) {
    sockaddr_un address{AF_UNIX, {}};
    (id + "-" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
    return call(socket, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  };
  auto new_socket = [] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); };
  std::string host = getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "";
  int listener = new_socket();
  if (!at(bind, listener, me) || listen(listener, SOMAXCONN)) throw std::system_error(errno, std::generic_category());
  Links links;
  for (int rank : ranks) {
    int socket = rank < me ? new_socket() : -1;
    while (rank < me && !at(connect, socket, rank)) usleep(1000);
    while (rank > me && socket < 0) socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    auto link = std::make_shared<Link>(socket);
    link->send("rank", std::to_string(me));
    link->send("host", host);
    link->remote = link->await("host") != host;
    links[std::stoi(link->await("rank"))] = link;
  }
  close(listener);
  return links;
}

}  // namespace stand_in
