"""The bundled suites, which `harness init` copies."""
