import sys

# openenv loads its web interface if it can, which is most of a server's start-up time.
sys.modules.setdefault("gradio", None)
