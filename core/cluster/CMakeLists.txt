pushmesh_layer(cluster
  SOURCES admission.cc advertisement.cc cbor.cc control_socket.cc status_poller.cc keys.cc
          listener.cc locator.cc member_protocol.cc scheduler_client.cc messages.cc bootstrap.cc
          observer.cc recovery.cc resumption.cc team_changes.cc
          scheduler.cc scheduler_protocol.cc team.cc job_monitor.cc
  USES pushmesh_monitor PkgConfig::zmq ${CMAKE_DL_LIBS})
