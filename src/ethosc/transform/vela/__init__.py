"""Everything that ethosc does only because Vela would otherwise compile a graph wrongly.

`workarounds` lists the rewrites of a legal graph. `restrictions` says what is not legal to begin
with, so that the forms avoid it. docs/vela-faults.md describes the faults.
"""
