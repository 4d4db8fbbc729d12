cameras:
  door:
    url: ${DOOR_URL}
    lines:
      entrance: [128, 0, 128, 192]
