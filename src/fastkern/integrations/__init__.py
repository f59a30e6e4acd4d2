"""Adapters for other libraries. Each needs its library, which `import fastkern` never imports."""
