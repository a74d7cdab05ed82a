<?xml version="1.0" encoding="UTF-8"?>
<!-- Warnings and the worker's own output, in at most 10 MB. -->
<Configuration>
  <Appenders>
    <RollingFile name="file" fileName="torchserve.log" filePattern="torchserve.%i.log">
      <PatternLayout pattern="%d{ISO8601} %p %c - %m%n"/>
      <SizeBasedTriggeringPolicy size="5 MB"/>
      <DefaultRolloverStrategy max="1"/>
    </RollingFile>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="info"/>
    <Root level="warn">
      <AppenderRef ref="file"/>
    </Root>
  </Loggers>
</Configuration>
