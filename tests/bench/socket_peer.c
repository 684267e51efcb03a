/* Round trips over one loopback TCP connection with no framing, by two processes that never sleep.
 * The kernel sizes the socket buffers: its limit is higher than that of SO_RCVBUF. Like Pushmesh
 * within a host, the connection uses Reno.
 */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "peer.h"

static int connection;

static int checked(int result, const char* what) {
  if (result < 0) {
    peer_fail(what);
  }
  return result;
}

/* Turns the result of send() or recv() into the number of bytes that moved. */
static uint64_t moved(ssize_t result) {
  if (result == 0) {
    errno = ECONNRESET;
  }
  if (result <= 0 && errno != EAGAIN && errno != EINTR) {
    peer_fail("transfer");
  }
  return result > 0 ? (uint64_t)result : 0;
}

void peer_send(const void* data, uint64_t size) {
  for (uint64_t done = 0; done < size;) {
    done +=
        moved(send(connection, (const char*)data + done, size - done, MSG_DONTWAIT | MSG_NOSIGNAL));
  }
}

void peer_receive(void* data, uint64_t size) {
  for (uint64_t done = 0; done < size;) {
    done += moved(recv(connection, (char*)data + done, size - done, MSG_DONTWAIT));
  }
}

static void connect_pair(int ends[2]) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  const int listener = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
  checked(bind(listener, (struct sockaddr*)&address, size), "bind");
  checked(listen(listener, 1), "listen");
  checked(getsockname(listener, (struct sockaddr*)&address, &size), "getsockname");
  ends[0] = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
  checked(connect(ends[0], (struct sockaddr*)&address, size), "connect");
  ends[1] = checked(accept(listener, NULL, NULL), "accept");
  close(listener);
}

int main(int argc, char** argv) {
  int ends[2];
  connect_pair(ends);
  const int is_client = checked(fork(), "fork") != 0;
  connection = ends[is_client];
  close(ends[!is_client]);
  const int on = 1;
  checked(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY");
  checked(setsockopt(connection, IPPROTO_TCP, TCP_CONGESTION, "reno", 4), "TCP_CONGESTION");

  peer_run("sockets", is_client, argc, argv);
  int status = 0;
  if (is_client) {
    checked(wait(&status), "wait");
  }
  return status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
