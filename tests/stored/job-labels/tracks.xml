<?xml version="1.0" encoding="utf-8"?>
<annotations>
<version>1.1</version>
<meta>
  <task>
    <mode>interpolation</mode>
    <labels>
      <label>
        <name>dog</name>
        <type>rectangle</type>
        <attributes>
          <attribute>
            <name>score</name>
            <mutable>True</mutable>
            <input_type>text</input_type>
            <default_value />
            <values />
          </attribute>
        </attributes>
      </label>
      <label>
        <name>cat &lt;&amp;"猫&gt;</name>
        <type>rectangle</type>
        <attributes>
          <attribute>
            <name>score</name>
            <mutable>True</mutable>
            <input_type>text</input_type>
            <default_value />
            <values />
          </attribute>
        </attributes>
      </label>
    </labels>
    <original_size>
      <width>400</width>
      <height>200</height>
    </original_size>
  </task>
</meta>
<track id="7" label="cat &lt;&amp;&quot;猫&gt;" source="auto">
  <box frame="0" outside="0" keyframe="1" occluded="0" xtl="20" ytl="30.5" xbr="120" ybr="90" z_order="0">
    <attribute name="score">0.75</attribute>
  </box>
  <box frame="1" outside="0" keyframe="1" occluded="0" xtl="20" ytl="30.5" xbr="120" ybr="90" z_order="0">
    <attribute name="score">0.75</attribute>
  </box>
  <box frame="2" outside="1" keyframe="1" occluded="0" xtl="20" ytl="30.5" xbr="120" ybr="90" z_order="0">
    <attribute name="score">0.75</attribute>
  </box>
</track>
</annotations>
