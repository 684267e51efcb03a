pushmesh_layer(cluster
  SOURCES admission.cc advertisement.cc beacon.cc cbor_check.cc control_socket.cc status_poller.cc keys.cc
          listener.cc locator.cc member_protocol.cc scheduler_client.cc messages.cc bootstrap_store.cc
          observer.cc pmix.cc rendezvous.cc roster.cc scheduler.cc scheduler_protocol.cc
          unauthenticated.cc survival.cc team.cc team_changes.cc token_probe.cc job_monitor.cc
  USES pushmesh_monitor PkgConfig::zmq nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
