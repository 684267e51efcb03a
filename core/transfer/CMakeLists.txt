pushmesh_layer(transfer SOURCES endpoint.cc preposted.cc rendezvous.cc schema.cc staging.cc
  USES pushmesh_transport)
