opbridge_add_tests(simd_test ${CMAKE_CURRENT_SOURCE_DIR})

# Other processors have one level, so all three probes are alike there and two are skipped.
foreach(level 1 3 4)
  add_library(simd_probe_${level} OBJECT probe.cpp)
  target_link_libraries(simd_probe_${level} PRIVATE opbridge::kit)
  target_include_directories(simd_probe_${level} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(simd_probe_${level} PRIVATE OPBRIDGE_PROBE_LEVEL=${level})
  target_compile_options(simd_probe_${level} PRIVATE -Wno-psabi)
  if(level GREATER 1 AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    target_compile_options(simd_probe_${level} PRIVATE -march=x86-64-v${level})
  endif()
  target_link_libraries(simd_test PRIVATE simd_probe_${level})
endforeach()
