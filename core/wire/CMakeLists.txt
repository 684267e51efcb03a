pushmesh_layer(wire SOURCES codec.cc secrets.cc USES pushmesh_memory PkgConfig::sodium)
