pushmesh_layer(cluster
  SOURCES admission.cc advertisement.cc beacon.cc cbor_check.cc channel.cc inquiries.cc keys.cc
          listener.cc locator.cc member_protocol.cc membership.cc messages.cc noticeboard.cc
          observer.cc pmix.cc rendezvous.cc roster.cc scheduler.cc scheduler_protocol.cc
          strangers.cc survival.cc team.cc team_changes.cc token_probe.cc watchtower.cc
  USES pushmesh_monitor PkgConfig::zmq nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
