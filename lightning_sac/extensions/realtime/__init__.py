"""An actor that keeps a robot's rate in a process of its own, and the learner's side of their link.

The actor writes its steps to disk in numbered packets, and deletes one only when the learner has it in a
checkpoint. The learner remembers the next number of each stream, so a packet that comes twice is stored once.
Nothing here imports Lightning.
"""
