; Unpacks the payload and runs set-up, which has the only question, and makes the entries in Windows.
; Unattended: installer.exe /S /TORCH=cpu /D=C:\the folder
Target amd64-unicode
Name "Whetstone"
OutFile "${OUT}"
RequestExecutionLevel user
ManifestDPIAware true
BrandingText "Whetstone ${VERSION}"

!include FileFunc.nsh
!include LogicLib.nsh
!include MUI2.nsh
!include WordFunc.nsh

!define APPS_KEY "Software\Microsoft\Windows\CurrentVersion\Uninstall\Whetstone"
!define KEPT "$INSTDIR\releases\${RELEASE}"
!define UNPACKED "$PLUGINSDIR\payload"

!define MUI_ICON "${PAYLOAD}/icon.ico"
!define MUI_UNICON "${PAYLOAD}/icon.ico"
!insertmacro MUI_PAGE_INSTFILES
!insertmacro MUI_UNPAGE_INSTFILES
!insertmacro MUI_LANGUAGE "English"

; All of it happens before this program's own window would open.
Function .onInit
  ${IfNot} ${Silent}
    Banner::show /set 76 "Whetstone Setup" "Unpacking..."
  ${EndIf}
  InitPluginsDir
  SetOutPath "${UNPACKED}"
  File /r "${PAYLOAD}/*"
  WriteUninstaller "${UNPACKED}\Uninstall.exe"
  SetOutPath "$PROFILE"

  StrCpy $1 ""
  ${If} ${Silent}
    StrCpy $1 "--unattended"
  ${Else}
    Banner::destroy
  ${EndIf}
  ${If} $INSTDIR != "" ; Only /D sets it.
    StrCpy $1 '$1 --dir "$INSTDIR"'
  ${EndIf}
  ${GetParameters} $0
  ClearErrors
  ${GetOptions} $0 "/TORCH=" $2
  ${IfNot} ${Errors}
    StrCpy $1 "$1 --torch $2"
  ${EndIf}

  ClearErrors
  ; pythonw.exe has no console window.
  ExecWait '"${UNPACKED}\runtime\pythonw.exe" -E -s "${UNPACKED}\start.py" $1' $0
  ${If} ${Errors}
    StrCpy $0 2
    MessageBox MB_ICONSTOP "Set-up could not start. Check that $TEMP has room, and that no virus scanner \
      or policy keeps programs there from running." /SD IDOK
  ${EndIf}
  SetErrorLevel $0
  Quit
FunctionEnd

Section
SectionEnd

Function un.LeavePath
  ReadRegStr $0 HKCU "Environment" "Path"
  StrLen $1 $0
  ; NSIS cuts a string at 1023 characters, so a longer PATH must not be written back.
  ${If} $1 < 1020
    ${WordReplace} ";$0;" ";$INSTDIR\bin;" ";" "+" $1
    ${If} $1 != ";$0;"
      StrCpy $1 $1 -1 1
      WriteRegExpandStr HKCU "Environment" "Path" $1
      SendMessage ${HWND_BROADCAST} ${WM_SETTINGCHANGE} 0 "STR:Environment" /TIMEOUT=2000
    ${EndIf}
  ${EndIf}
FunctionEnd

; Set-up asks and shows the progress here too. This removes what a running Python cannot.
Function un.onInit
  SetOutPath "$PROFILE"
  ${If} ${FileExists} "${KEPT}\runtime\pythonw.exe"
    StrCpy $1 ""
    ${If} ${Silent}
      StrCpy $1 "--unattended"
    ${EndIf}
    StrCpy $0 2
    ExecWait '"${KEPT}\runtime\pythonw.exe" -E -s "${KEPT}\start.py" --dir "$INSTDIR" --uninstall $1' $0
    ${If} $0 != 0
      SetErrorLevel $0
      Quit
    ${EndIf}
  ${ElseIf} ${FileExists} "$INSTDIR\.whetstone" ; A virus scanner may have taken Python.
    MessageBox MB_OKCANCEL "Remove Whetstone? Your runs, models and settings are kept." /SD IDOK IDOK +2
    Quit
    RMDir /r "$INSTDIR\envs"
    RMDir /r "$INSTDIR\cache"
    Delete "$INSTDIR\installed.json"
    Delete "$INSTDIR\whetstone.cmd"
    Delete "$INSTDIR\bin\whetstone.cmd"
    RMDir "$INSTDIR\bin"
    Delete "$INSTDIR\setup.log" ; Release 1 kept it here.
    Call un.LeavePath
    ReadRegStr $0 HKCU "${APPS_KEY}" "InstallLocation"
    ${If} $0 == $INSTDIR ; The entries of another installation stay.
      Delete "$SMPROGRAMS\Whetstone.lnk"
      Delete "$SMPROGRAMS\Whetstone Setup.lnk"
      DeleteRegKey HKCU "${APPS_KEY}"
    ${EndIf}
  ${Else}
    MessageBox MB_ICONSTOP "Whetstone is not installed in $INSTDIR." /SD IDOK
    Quit
  ${EndIf}
  RMDir /r "$INSTDIR\releases"
  Delete "$INSTDIR\Uninstall.exe"
  Delete "$INSTDIR\.whetstone"
  RMDir "$INSTDIR"
  ${If} ${FileExists} "$INSTDIR\*.*" ; Without the marker, set-up would refuse this folder next time.
    FileOpen $0 "$INSTDIR\.whetstone" w
    FileClose $0
  ${EndIf}
  SetErrorLevel 0
  Quit
FunctionEnd

Section Uninstall
SectionEnd
