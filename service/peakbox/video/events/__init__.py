"""Line crossings and zone entries and exits: their log, and their delivery."""
