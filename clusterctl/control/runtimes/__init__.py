"""The Python environments in which Ray and jobs run: presets, locks, downloads and installs."""
