"""Stock torch's `ExportedProgram`, FX graphs and module calls, to and from a `Program`."""
