// The kinds of link that the conformance suites run on.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/settings.h"
#include "transport/link.h"

namespace pushmesh {

/// The two ends of a link, in one process.
struct LinkPair {
  std::unique_ptr<Link> first;
  std::unique_ptr<Link> second;
  /// Moves a simulated network on, and says whether anything moved; real ones move by themselves.
  /// Any thread may call it, even when the links are gone.
  std::function<bool()> step = [] { return false; };
  /// If it is not null, the step() of any pair with the same value moves this one too.
  const void* network = nullptr;
};

/// A real link, made by two connectors. The first end dials.
LinkPair connect_with(const Settings& first, const Settings& second);

/// The same, with connectors that allow only `transport`.
LinkPair connect_over(const char* transport);

/// A TCP link whose ends ask for so many streams.
LinkPair connect_over_streams(int first, int second);

/// A link between Soft-RoCE devices, whose step() says whether the network still carries something.
LinkPair connect_over_rdma(const char* first_devices, const char* second_devices);

struct LinkKind {
  std::string name;  ///< It starts with the transport's.
  std::function<LinkPair()> connect;
};

std::vector<LinkKind> link_kinds();

}  // namespace pushmesh
