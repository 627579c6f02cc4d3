"""ExportedProgram and FX, to and from Program."""
