"""The machine and the world outside it: devices, hosts, files, the Hub, and what a step costs."""
