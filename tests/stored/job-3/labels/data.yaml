nc: 3
names:
- red
- green
- blue
