file(GLOB sources CONFIGURE_DEPENDS *.cpp)
opbridge_add_module(opbridge_ops CPU_LEVELS 3 4 SOURCES ${sources})
install(TARGETS opbridge_ops DESTINATION lib)
