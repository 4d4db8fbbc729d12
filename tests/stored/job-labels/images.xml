<?xml version="1.0" encoding="utf-8"?>
<annotations>
<version>1.1</version>
<meta>
  <task>
    <mode>annotation</mode>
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
  </task>
</meta>
<image id="0" name="may/två #1.jpg" width="400" height="200">
  <box label="cat &lt;&amp;&quot;猫&gt;" source="auto" occluded="0" xtl="20" ytl="30.5" xbr="120" ybr="90" z_order="0">
    <attribute name="score">0.75</attribute>
  </box>
</image>
<image id="1" name="empty.jpg" width="400" height="200" />
</annotations>
