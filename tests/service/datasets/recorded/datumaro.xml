<?xml version="1.0" encoding="utf-8"?>
<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <id></id>
      <name>val</name>
      <size>2</size>
      <mode>annotation</mode>
      <overlap></overlap>
      <start_frame>0</start_frame>
      <stop_frame>2</stop_frame>
      <frame_filter></frame_filter>
      <z_order>True</z_order>
      <labels>
        <label>
          <name>dog</name>
          <attributes>
          </attributes>
        </label>
        <label>
          <name>cat &lt;&amp;"猫&gt;</name>
          <attributes>
          </attributes>
        </label>
        <label>
          <name>night</name>
          <attributes>
          </attributes>
        </label>
      </labels>
    </task>
  </meta>
  <image id="0" name="may/två #1.png" width="200" height="100">
    <box label='cat &lt;&amp;"猫&gt;' occluded="0" outside="0" keyframe="0" xtl="20.00" ytl="10.50" xbr="120.00" ybr="60.00" z_order="0">
    </box>
    <box label="dog" occluded="0" outside="0" keyframe="0" xtl="40.00" ytl="40.00" xbr="100.00" ybr="60.00" rotation="30.00" z_order="0">
    </box>
    <polygon label="dog" occluded="0" outside="0" keyframe="0" points="10.00,70.00;40.00,75.00;25.00,95.00" z_order="0">
    </polygon>
    <mask label='cat &lt;&amp;"猫&gt;' occluded="0" outside="0" keyframe="0" rle="6140, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 10, 190, 50, 150, 50, 150, 50, 150, 50, 150, 50, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 155, 45, 6010" left="0" top="0" width="200" height="100" z_order="0">
    </mask>
    <box label="dog" occluded="0" outside="0" keyframe="0" xtl="150.00" ytl="5.00" xbr="180.00" ybr="25.00" z_order="0" group_id="5">
    </box>
    <polygon label="dog" occluded="0" outside="0" keyframe="0" points="151.00,6.00;179.00,6.00;165.00,24.00" z_order="0" group_id="5">
    </polygon>
    <box label="dog" occluded="0" outside="1" keyframe="0" xtl="1.00" ytl="1.00" xbr="10.00" ybr="10.00" z_order="0">
    </box>
    <polyline label="dog" occluded="0" outside="0" keyframe="0" points="1.00,2.00;3.00,4.00" z_order="0">
    </polyline>
    <points label="dog" occluded="0" outside="0" keyframe="0" points="5.00,6.00" z_order="0">
    </points>
    <tag label="night">
    </tag>
  </image>
  <image id="1" name="empty.png" width="200" height="100">
  </image>
</annotations>